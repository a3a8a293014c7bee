{{/* Each component's command line, as a YAML list. */}}

{{- define "chiasm.command" -}}
{{- $values := .root.Values -}}
{{- $ports := get (include "chiasm.ports" .root | fromYaml) .component -}}
{{- $host := contains ":" $values.listenAddress | ternary (printf "[%s]" $values.listenAddress) $values.listenAddress -}}
{{ include (printf "chiasm.command.%s" .component) .root }}
{{- if ne .component "gateway" }}
- "--listen={{ $host }}:{{ $ports.grpc }}"
- --device={{ $values.gpu.enabled | ternary "cuda" "cpu" }}
{{- end }}
- "--monitor={{ $host }}:{{ $ports.monitor }}"
- --drain-timeout={{ int $values.drainTimeoutSeconds }}
- --log-level={{ $values.logs.level }}
- --log-format={{ $values.logs.format }}
{{- with $values.tracing.endpoint }}
- {{ printf "--otlp-endpoint=%s" . | quote }}
{{- end }}
{{- with $values.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- with $values.adapters }}
- {{ printf "--lora-modules=%s" (toJson .) | quote }}
{{- end }}
{{- if $values.mtls.existingSecret }}
- --mtls-cert=/secrets/mtls/tls.crt
- --mtls-key=/secrets/mtls/tls.key
- --mtls-ca=/secrets/mtls/ca.crt
{{- end }}
{{- range (get $values .component).args }}
- {{ quote . }}
{{- end }}
- "--"
- {{ quote $values.model }}
{{- end -}}

{{- define "chiasm.command.gateway" -}}
{{- $ports := include "chiasm.ports" . | fromYaml -}}
{{- $llm := include "chiasm.componentName" (dict "root" . "component" "llm") -}}
{{- $targets := list (printf "%s:%v" $llm $ports.llm.grpc) -}}
{{- if gt (int .Values.llm.nodes) 1 -}}
  {{- /* Only the first pod of each replica takes requests. */ -}}
  {{- $targets = list -}}
  {{- range until (int .Values.llm.replicas) -}}
    {{- $first := mul . $.Values.llm.nodes -}}
    {{- $targets = append $targets (printf "%s-%d.%s.%s:%v" $llm $first $llm $.Release.Namespace $ports.llm.grpc) -}}
  {{- end -}}
{{- end -}}
- chiasm-gateway
- "--host={{ .Values.listenAddress }}"
- --port={{ $ports.gateway.http }}
- --grpc-port={{ $ports.gateway.grpc }}
- --llm={{ join "," $targets }}
{{- with .Values.modelName }}
- {{ printf "--model-name=%s" . | quote }}
{{- end }}
{{- if include "chiasm.keysSecret" . }}
- --api-keys-file=/secrets/keys/keys
{{- end }}
{{- if .Values.tls.existingSecret }}
- --tls-cert=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
{{- end }}
{{- end -}}

{{- define "chiasm.command.llm" -}}
{{- $ports := include "chiasm.ports" . | fromYaml -}}
{{- $nodes := int .Values.llm.nodes -}}
{{- if gt $nodes 1 -}}
{{- $llm := include "chiasm.componentName" (dict "root" . "component" "llm") -}}
{{/* Consecutive pods form a replica. Kubernetes turns $$ into $. */}}
- sh
- -c
- >-
  node=$$((POD_INDEX % {{ $nodes }}));
  exec chiasm-llm --node-rank=$node
  --dist-addr={{ $llm }}-$$((POD_INDEX - node)).{{ $llm }}:{{ $ports.llm.nodes }} "$@"
- sh
- --nnodes={{ $nodes }}
- --join-timeout={{ int .Values.startupTimeoutSeconds }}
{{- else -}}
- chiasm-llm
{{- end }}
- --tp={{ int .Values.llm.tp }}
{{- if and .Values.encoder.enabled .Values.encoder.colocate }}
- --encoders=1
{{- range .Values.encoder.args }}
- {{ quote . }}
{{- end }}
{{- else if .Values.encoder.enabled }}
- --encoder={{ include "chiasm.componentName" (dict "root" . "component" "encoder") }}:{{ $ports.encoder.grpc }}
{{- end }}
{{- end -}}

{{- define "chiasm.command.encoder" -}}
- chiasm-encoder
{{- end -}}
