{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- $file := $.Files.Get "files/dashboard.yaml" | replace "$scope" (include "chiasm.scope" $) | fromYaml }}
{{- range $index, $panel := $file.panels }}
  {{- $targets := list }}
  {{- range $legend, $query := $panel.queries }}
    {{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "legendFormat" $legend "expr" (trim $query)) }}
  {{- end }}
  {{- $stacking := dict "stacking" (dict "mode" "normal") "fillOpacity" 40 }}
  {{- $panels = append $panels (dict
    "id" (add1 $index)
    "type" "timeseries"
    "title" $panel.title
    "datasource" $source
    "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
    "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0 "custom" (empty $panel.stacked | ternary dict $stacking)) "overrides" list)
    "targets" $targets) }}
{{- end }}
{{- $release := printf "%s/%s" $.Release.Namespace $.Release.Name }}
{{- $uid := printf "chiasm-%s" (sha256sum $release | trunc 12) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "dashboard" "labels" .labels) | nindent 2 }}
data:
  {{ $uid }}.json: |
    {{- dict
      "uid" $uid
      "title" (printf "Chiasm: %s" $release)
      "schemaVersion" 39
      "graphTooltip" 1
      "refresh" "30s"
      "time" (dict "from" "now-1h" "to" "now")
      "templating" (dict "list" (list (dict "name" "source" "type" "datasource" "query" "prometheus")))
      "panels" $panels | toPrettyJson | nindent 4 }}
{{- end }}
{{- end }}
