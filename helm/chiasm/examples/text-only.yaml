# A language model without a vision tower.
model: Qwen/Qwen2.5-7B-Instruct
encoder:
  enabled: false
llm:
  args: [--require-kernels]
  replicas: 2
