{{- range $component := include "chiasm.components" . | splitList " " }}
{{- $this := dict "root" $ "component" $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ (get $.Values $component).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "chiasm.selector" $this | nindent 6 }}
{{- end }}
