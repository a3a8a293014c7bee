{{- $this := dict "root" . "component" "gateway" "name" (include "chiasm.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "chiasm.selector" $this | nindent 4 }}
  ports:
    {{- $tls := not (empty .Values.tls.existingSecret) }}
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      {{- with .Values.service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
      appProtocol: {{ $tls | ternary "https" "http" }}
    - name: grpc
      port: {{ int .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ $tls | ternary "https" "kubernetes.io/h2c" }}
