{{- /* What the schema cannot say, or could say only in words that name no remedy. */ -}}
{{- with .Values -}}
{{- if not .model -}}
  {{- fail "Name a model, as in --set model=OpenGVLab/InternVL3-8B-hf." -}}
{{- end -}}
{{- if mod .llm.tp .llm.nodes -}}
  {{- fail "llm.tp counts the GPUs of all of a replica's pods, and must be a multiple of llm.nodes." -}}
{{- end -}}
{{- if and .llm.autoscaling.enabled (gt (int .llm.nodes) 1) -}}
  {{- fail "An autoscaler adds single pods, so llm.autoscaling needs llm.nodes=1. Set llm.replicas instead." -}}
{{- end -}}
{{- if and .encoder.autoscaling.enabled (or .encoder.colocate (not .encoder.enabled)) -}}
  {{- fail "encoder.autoscaling needs encoders in pods of their own: encoder.enabled without encoder.colocate." -}}
{{- end -}}
{{- range $component := list "gateway" "llm" "encoder" -}}
  {{- with (get $.Values $component).autoscaling -}}
    {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
      {{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas." $component) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and .hub.token .hub.existingSecret -}}
  {{- fail "Give either hub.token or hub.existingSecret." -}}
{{- end -}}
{{- if and .apiKeys.keys .apiKeys.existingSecret -}}
  {{- fail "Give either apiKeys.keys or apiKeys.existingSecret." -}}
{{- end -}}
{{- if and .cache.persistent .cache.existingClaim -}}
  {{- fail "Give either cache.persistent or cache.existingClaim." -}}
{{- end -}}
{{- $exposed := or .ingress.enabled (ne .service.type "ClusterIP") -}}
{{- if and $exposed (not (or .apiKeys.keys .apiKeys.existingSecret .apiKeys.allowAnonymous)) -}}
  {{- fail "This would expose a server without keys. Set apiKeys.existingSecret or apiKeys.keys, or else apiKeys.allowAnonymous=true." -}}
{{- end -}}
{{- end -}}
