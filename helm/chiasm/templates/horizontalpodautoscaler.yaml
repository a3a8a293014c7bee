{{- range $component := include "chiasm.components" . | splitList " " }}
{{- $this := dict "root" $ "component" $component }}
{{- with (get $.Values $component).autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "chiasm.componentName" $this }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  {{- with .behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  metrics:
    {{- with .cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int . }}}
    {{- end }}
    {{- $tiles := lower $.Values.model | contains "qwen" | ternary 2 16 }}
    {{- $targets := dict
      "chiasm_encoder_tiles_waiting" (eq (toString .tilesWaiting) "auto" | ternary $tiles .tilesWaiting)
      "chiasm_llm_requests_waiting" .requestsWaiting
      "chiasm_llm_kv_cache_usage_ratio" .kvCacheUsage }}
    {{- range $metric, $target := $targets }}{{ if $target }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
