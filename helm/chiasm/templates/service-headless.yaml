{{- /* gRPC keeps its connections, so a caller must know every pod in order to balance over them. */}}
{{- range $component := include "chiasm.components" . | splitList " " }}
{{- $this := dict "root" $ "component" $component }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  {{- if ne $component "gateway" }}
  {{- /* Callers probe each address themselves, which is quicker than DNS and tells them the cause. */}}
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "chiasm.selector" $this | nindent 4 }}
  ports:
    {{- range $name, $port := get (include "chiasm.ports" $ | fromYaml) $component }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
