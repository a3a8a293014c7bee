{{/* A helper that concerns one component takes (dict "root" $ "component" NAME). */}}

{{/* Short enough for a StatefulSet's pods, which leaves 52 characters with the suffix. */}}
{{- define "chiasm.name" -}}
{{- $name := contains "chiasm" .Release.Name | ternary .Release.Name (printf "%s-chiasm" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 44 -}}
{{- printf "%s-%s" (trunc 37 $name) (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "chiasm.componentName" -}}
{{ include "chiasm.name" .root }}-{{ .component }}
{{- end -}}

{{/* What the pods that can work together share. files/handover.py finds them by it. */}}
{{- define "chiasm.hostname" -}}
model-{{ list .Values.model .Values.revision .Values.adapters | toJson | sha256sum | trunc 8 }}
{{- end -}}

{{- define "chiasm.releaseSelector" -}}
app.kubernetes.io/name: chiasm
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "chiasm.selector" -}}
{{ include "chiasm.releaseSelector" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end -}}

{{- define "chiasm.labels" -}}
{{ include "chiasm.selector" . }}
app.kubernetes.io/version: {{ quote .root.Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version }}
{{- end -}}

{{/* May also take a "name", and more "labels". */}}
{{- define "chiasm.metadata" -}}
name: {{ .name | default (include "chiasm.componentName" .) }}
namespace: {{ quote .root.Release.Namespace }}
labels:
  {{- merge (include "chiasm.labels" . | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* The components that have pods of their own. */}}
{{- define "chiasm.components" -}}
gateway llm{{ if and .Values.encoder.enabled (not .Values.encoder.colocate) }} encoder{{ end }}
{{- end -}}

{{- define "chiasm.ports" -}}
gateway: {http: 23333, grpc: 23334, monitor: 23338}
llm: {grpc: 23335, monitor: 23338{{ if gt (int .Values.llm.nodes) 1 }}, nodes: 23337{{ end }}}
encoder: {grpc: 23336, monitor: 23338}
{{- end -}}

{{- define "chiasm.image" -}}
{{- $image := .root.Values.image -}}
{{- $name := has .component (list "llm" "encoder") | ternary (.root.Values.gpu.enabled | ternary $image.gpu ($image.cpu | default $image.gpu)) $image.gateway -}}
{{ list (trimSuffix "/" $image.registry) $name | compact | join "/" }}:{{ $image.tag | default .root.Chart.AppVersion }}
{{- end -}}

{{/* The names of Secrets and of the claim, each empty if there is none. */}}
{{- define "chiasm.hubSecret" -}}
{{ .Values.hub.token | empty | ternary .Values.hub.existingSecret (include "chiasm.name" .) }}
{{- end -}}

{{- define "chiasm.keysSecret" -}}
{{ .Values.apiKeys.keys | empty | ternary .Values.apiKeys.existingSecret (include "chiasm.name" .) }}
{{- end -}}

{{- define "chiasm.cacheClaim" -}}
{{ .Values.cache.persistent | ternary (printf "%s-cache" (include "chiasm.name" .)) .Values.cache.existingClaim }}
{{- end -}}

{{- define "chiasm.url" -}}
{{ .Values.tls.existingSecret | empty | ternary "http" "https" }}://{{ include "chiasm.name" . }}:{{ int .Values.service.port }}
{{- end -}}

{{/* The PromQL matchers that pick this release's series. */}}
{{- define "chiasm.scope" -}}
namespace="{{ .Release.Namespace }}", app_kubernetes_io_instance="{{ .Release.Name }}"
{{- end -}}

{{- define "chiasm.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* What every pod's spec has, the test's too. */}}
{{- define "chiasm.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}
