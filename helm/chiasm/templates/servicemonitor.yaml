{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "metrics" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "chiasm.releaseSelector" $ | nindent 6 }}
  {{- /* The rules and the dashboard tell releases apart by it. */}}
  targetLabels: [app.kubernetes.io/instance]
  endpoints:
    - port: monitor
      interval: {{ .interval }}
{{- end }}
{{- end }}
