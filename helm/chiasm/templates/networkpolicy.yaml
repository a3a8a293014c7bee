{{- if .Values.networkPolicy.enabled }}
{{- /* The inner services check no API key, so each admits only the component that calls it. */}}
{{- $callers := dict "gateway" "test" "llm" "gateway" "encoder" "llm" }}
{{- range $component := include "chiasm.components" . | splitList " " }}
{{- $this := dict "root" $ "component" $component }}
{{- $ports := get (include "chiasm.ports" $ | fromYaml) $component }}
{{- $clients := eq $component "gateway" | ternary $.Values.networkPolicy.clients list }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chiasm.selector" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $ports.grpc }}
        {{- with $ports.http }}
        - port: {{ . }}
        {{- end }}
      {{- if or $clients (ne $component "gateway") }}
      from:
        - podSelector:
            matchLabels:
              {{- include "chiasm.selector" (dict "root" $ "component" (get $callers $component)) | nindent 14 }}
        {{- with $clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
    - ports:
        - port: {{ $ports.monitor }}
      {{- with $.Values.networkPolicy.monitors }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- /* For files/handover.py. */}}
        - podSelector:
            matchLabels:
              {{- include "chiasm.selector" $this | nindent 14 }}
      {{- end }}
    {{- if $ports.nodes }}
    {{- /* gloo and NCCL choose their ports at random. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "chiasm.selector" $this | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
