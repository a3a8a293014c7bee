# For a model that one machine cannot hold: two replicas, each on two nodes with two 80 GB GPUs.
# Every layer sums across the nodes twice, so they need a fast network.
model: OpenGVLab/InternVL2-Llama3-76B
cache:
  persistent: true
encoder:
  args: [--require-kernels]
  replicas: 2
  resources:
    requests: {memory: 24Gi}
llm:
  args: [--require-kernels]
  replicas: 2
  tp: 4
  nodes: 2
