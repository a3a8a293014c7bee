{{- range $component := include "chiasm.components" . | splitList " " }}
{{- if not (and (eq $component "llm") (gt (int $.Values.llm.nodes) 1)) }}
{{- $this := dict "root" $ "component" $component }}
{{- $own := get $.Values $component }}
{{- $least := $own.autoscaling.enabled | ternary $own.autoscaling.minReplicas $own.replicas | int }}
{{- $surge := get (dict "always" true "never" false "auto" (le $least 1)) ($own.surge | default "always") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- if ne $component "gateway" }}
  {{- /* Callers find a new pod through DNS, whose answers may be this old. */}}
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupTimeoutSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $surge | ternary "25%" 0 }}
      maxUnavailable: {{ $surge | ternary 0 $own.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "chiasm.selector" $this | nindent 6 }}
  template:
    {{- include "chiasm.pod" $this | nindent 4 }}
{{- end }}
{{- end }}
