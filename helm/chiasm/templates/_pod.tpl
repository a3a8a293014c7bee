{{/* The pod template of every component. */}}
{{- define "chiasm.pod" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .component -}}
{{- $isGateway := eq .component "gateway" -}}
{{- $onGpu := and $values.gpu.enabled (not $isGateway) -}}
{{- $ports := get (include "chiasm.ports" .root | fromYaml) .component -}}
{{- /* A gateway needs no weights, so it need not be where the chart's claim can be mounted. */ -}}
{{- $claim := and $isGateway (not (hasPrefix "/" $values.model)) (not (toJson $values.adapters | contains `:"/`)) | ternary $values.cache.existingClaim (include "chiasm.cacheClaim" .root) -}}
{{- /* A StatefulSet names its pods itself, so DNS cannot tell their models apart. */ -}}
{{- $named := eq (int $values.llm.nodes) 1 -}}
{{- $caller := $named | ternary (get (dict "llm" "gateway" "encoder" "llm") .component) "" -}}
{{- $stopSeconds := add $values.drainTimeoutSeconds 30 -}}
{{- $secrets := dict "mtls" $values.mtls.existingSecret -}}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $ports.monitor) -}}
{{- if $isGateway -}}
  {{- $_ := set $secrets "tls" $values.tls.existingSecret -}}
  {{- $_ := set $secrets "keys" (include "chiasm.keysSecret" .root) -}}
  {{- /* Keys are read at start-up, so new ones must replace the pods. */ -}}
  {{- with $values.apiKeys.keys }}{{ $_ := set $annotations "checksum/keys" (toJson . | sha256sum) }}{{ end -}}
{{- end -}}
metadata:
  labels:
    {{- merge (include "chiasm.selector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- mergeOverwrite $annotations ($own.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- include "chiasm.podBasics" .root | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $stopSeconds (empty $caller | ternary 0 $values.handoverTimeoutSeconds) }}
  {{- if $named }}
  hostname: {{ include "chiasm.hostname" .root }}
  subdomain: {{ include "chiasm.componentName" . }}
  {{- end }}
  {{- if and $onGpu $values.gpu.runtimeClassName }}
  runtimeClassName: {{ quote $values.gpu.runtimeClassName }}
  {{- end }}
  {{- with pick $own "nodeSelector" "affinity" "priorityClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- $gpuNodes := dict "key" $values.gpu.resource "operator" "Exists" "effect" "NoSchedule" }}
  {{- with concat ($onGpu | ternary (list $gpuNodes) list) ($own.tolerations | default list) }}
  tolerations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  topologySpreadConstraints:
    {{- if $own.topologySpreadConstraints }}
    {{- toYaml $own.topologySpreadConstraints | nindent 4 }}
    {{- else }}
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "chiasm.selector" . | nindent 10 }}
    {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ include "chiasm.image" . | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- include "chiasm.command" . | trim | nindent 8 }}
      env:
        - {name: HF_HOME, value: /cache/huggingface}
        {{- /* Triton replaces files that other pods have open, which NFS does not survive. */}}
        - {name: TRITON_CACHE_DIR, value: {{ and $claim (or $values.cache.existingClaim (eq $values.cache.accessMode "ReadWriteMany")) | empty | ternary "/cache" "/tmp" }}/triton}
        {{- with include "chiasm.hubSecret" .root }}
        - name: HF_TOKEN
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
        {{- end }}
        {{- if $ports.nodes }}
        - name: POD_INDEX
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
        {{- end }}
        {{- with $own.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        {{- range $name, $port := $ports }}
        - {name: {{ $name }}, containerPort: {{ $port }}}
        {{- end }}
      {{- /* The other two probes begin once this one has passed, and look at no other service. */}}
      startupProbe:
        {{- if $isGateway }}
        {{- /* A new gateway must not replace an old one before its model's services can answer. */}}
        httpGet: {path: /health, port: http, scheme: {{ $values.tls.existingSecret | empty | ternary "HTTP" "HTTPS" }}}
        {{- else }}
        httpGet: {path: /readyz, port: monitor}
        {{- end }}
        terminationGracePeriodSeconds: {{ $stopSeconds }}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div (add $values.startupTimeoutSeconds 4) 5 }}
      readinessProbe:
        httpGet: {path: /readyz, port: monitor}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /livez, port: monitor}
        terminationGracePeriodSeconds: {{ $stopSeconds }}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- if $isGateway }}
      {{- /* Proxies go on sending to a pod for a moment after it has left its Service. */}}
      lifecycle:
        preStop: {exec: {command: [sleep, "5"]}}
      {{- else if $caller }}
      lifecycle:
        preStop:
          exec:
            command:
              - python
              - -c
              - {{ .root.Files.Get "files/handover.py" | quote }}
              - {{ include "chiasm.hostname" .root }}
              - {{ include "chiasm.componentName" . }}
              - {{ include "chiasm.componentName" (dict "root" .root "component" $caller) }}
              - {{ quote $ports.monitor }}
              {{- if and (eq .component "llm") (include "chiasm.components" .root | contains "encoder") }}
              - {{ include "chiasm.componentName" (dict "root" .root "component" "encoder") }}
              {{- end }}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- include "chiasm.resources" . | nindent 8 }}
      securityContext:
        {{- include "chiasm.containerSecurity" . | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- if eq .component "llm" }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
        {{- end }}{{ end }}
        {{- with $own.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: cache
      {{- with $claim }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    {{- if eq .component "llm" }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $own.shmSize }}}
    {{- end }}
    {{- range $name, $secret := $secrets }}{{ if $secret }}
    - name: {{ $name }}
      secret: {secretName: {{ quote $secret }}}
    {{- end }}{{ end }}
    {{- with $own.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- define "chiasm.resources" -}}
{{- $values := .root.Values -}}
{{- $resources := deepCopy ((get $values .component).resources | default dict) -}}
{{- $gpus := get (dict "gateway" 0 "encoder" 1 "llm" (div $values.llm.tp $values.llm.nodes)) .component -}}
{{- if eq .component "llm" -}}
  {{- $defaults := dict "cpu" (add $gpus 2) "memory" (printf "%dGi" (add 8 (mul 4 $gpus))) -}}
  {{- /* A request above a given limit would be invalid. Without one, the limit is the request. */ -}}
  {{- range $name, $_ := $resources.limits }}{{ $_ := unset $defaults $name }}{{ end -}}
  {{- $resources = merge $resources (dict "requests" $defaults) -}}
{{- end -}}
{{- if and $values.gpu.enabled $gpus -}}
  {{- $resources = merge (dict "limits" (dict $values.gpu.resource $gpus)) $resources -}}
{{- end -}}
{{ toYaml $resources }}
{{- end -}}
