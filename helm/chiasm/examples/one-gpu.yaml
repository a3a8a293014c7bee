# Everything on a single GPU of 40 GB or more.
model: OpenGVLab/InternVL3-8B-hf
encoder:
  colocate: true
llm:
  args: [--require-kernels]
  # There is no second GPU to start an upgraded pod on.
  surge: never
cache:
  # One pod mounts it, so any storage will do.
  persistent: true
  accessMode: ReadWriteOnce
  size: 50Gi
