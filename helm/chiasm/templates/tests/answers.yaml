{{- $this := dict "root" . "component" "test" }}
{{- $keys := include "chiasm.keysSecret" . }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" $this | nindent 2 }}
  annotations:
    helm.sh/hook: test
    {{- /* A pod that is deleted at once has no log left for `helm test --logs`. */}}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "chiasm.podBasics" . | nindent 2 }}
  restartPolicy: Never
  {{- with pick .Values.gateway "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "chiasm.image" $this | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - python
        - -c
        - {{ .Files.Get "files/ask.py" | quote }}
        - {{ include "chiasm.url" . }}
        - {{ .Values.encoder.enabled | ternary "image" "text" }}
        - {{ int .Values.startupTimeoutSeconds | quote }}
      {{- if $keys }}
      env:
        - name: KEYS
          valueFrom: {secretKeyRef: {name: {{ quote $keys }}, key: keys}}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 256Mi}
      securityContext:
        {{- include "chiasm.containerSecurity" . | nindent 8 }}
