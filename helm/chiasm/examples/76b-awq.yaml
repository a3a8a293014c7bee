# The largest InternVL2 in production: 4-bit replicas on two 80 GB GPUs each, scaled with the load.
# It needs ReadWriteMany storage, the Prometheus Operator, a custom metrics API, and these Secrets:
#   kubectl create secret generic vlm-keys --from-file=keys=keys.txt
#   kubectl create secret tls vlm-tls --cert cert.pem --key key.pem
model: OpenGVLab/InternVL2-Llama3-76B-AWQ
apiKeys:
  existingSecret: vlm-keys
cache:
  persistent: true
logs:
  format: json
gateway:
  autoscaling: {enabled: true}
encoder:
  args: [--require-kernels]
  resources:
    requests: {memory: 24Gi}
  autoscaling: {enabled: true, minReplicas: 2}
llm:
  args: [--require-kernels]
  tp: 2
  autoscaling: {enabled: true, minReplicas: 2}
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
monitoring:
  serviceMonitor: {enabled: true}
  rules: {enabled: true}
  dashboard: {enabled: true}
