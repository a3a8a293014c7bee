# A trial on any cluster, without GPUs: SmolVLM-256M in about 6 GiB of memory.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image:
  cpu: chiasm-cpu
gpu:
  enabled: false
gateway:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
encoder:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
llm:
  args: [--kv-cache-tokens=16384]
  resources:
    requests: {cpu: 500m, memory: 3Gi}
