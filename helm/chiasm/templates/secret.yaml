{{- if or .Values.hub.token .Values.apiKeys.keys }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "chiasm.metadata" (dict "root" . "component" "secrets" "name" (include "chiasm.name" .)) | nindent 2 }}
data:
  {{- with .Values.hub.token }}
  token: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.apiKeys.keys }}
  keys: {{ join "\n" . | b64enc | quote }}
  {{- end }}
{{- end }}
