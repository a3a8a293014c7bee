{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "gateway" "name" (include "chiasm.name" $)) | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      {{- with .host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "chiasm.name" $ }}
                port: {name: http}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
