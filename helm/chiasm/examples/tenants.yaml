# One Qwen model for several teams, behind an Ingress. Each team has its own key, share and limits,
# which keys.txt gives on the key's line (docs/security.md):
#   sk-7f3a9c name=search weight=3
#   sk-c04d77 name=nightly max_requests=64 tokens_per_minute=2000000
# Each of the two gateways counts the limits by itself. It needs a custom metrics API, and:
#   kubectl create secret generic vlm-keys --from-file=keys=keys.txt
#   kubectl create secret tls vlm-tls --cert cert.pem --key key.pem
model: Qwen/Qwen3.5-9B
# Clients keep this name when the model changes.
modelName: vlm
apiKeys:
  existingSecret: vlm-keys
encoder:
  args: [--require-kernels]
  autoscaling: {enabled: true}
llm:
  args: [--require-kernels]
  replicas: 2
ingress:
  enabled: true
  host: vlm.example.com
  tlsSecret: vlm-tls
  className: nginx
  # For ingress-nginx. Any controller must pass 128 MiB bodies, wait as long as --request-timeout,
  # and pass each token on at once.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 128m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "1830"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "1830"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
