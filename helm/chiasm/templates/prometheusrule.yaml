{{- with .Values.monitoring.rules }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "alerts" "labels" .labels) | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "$scope" (include "chiasm.scope" $) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
