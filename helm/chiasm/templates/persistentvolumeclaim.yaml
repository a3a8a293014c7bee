{{- with .Values.cache }}
{{- if .persistent }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
