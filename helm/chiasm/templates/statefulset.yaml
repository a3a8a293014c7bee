{{- if gt (int .Values.llm.nodes) 1 }}
{{- $this := dict "root" . "component" "llm" }}
{{- /*
One set holds every replica. An upgrade goes from the last pod to the first and waits for each, and a
replica's first pod is ready only with its whole group. So one replica is down at a time.
*/}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
spec:
  replicas: {{ mul .Values.llm.replicas .Values.llm.nodes }}
  serviceName: {{ include "chiasm.componentName" $this }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "chiasm.selector" $this | nindent 6 }}
  template:
    {{- include "chiasm.pod" $this | nindent 4 }}
{{- end }}
