# Two fine-tunes beside their base model, on one GPU. A request chooses one by its `model`.
# The claim `models` holds the adapters' folders as PEFT saved them. A hub id works in their place.
model: Qwen/Qwen3.5-9B
modelName: base
# Save a new version in a new folder: a change here replaces the pods, and one in place does not.
adapters:
  invoices: /cache/adapters/invoices-v1
  receipts: /cache/adapters/receipts-v1
cache:
  existingClaim: models
encoder:
  colocate: true
llm:
  args: [--require-kernels]
  # There is no second GPU to start an upgraded pod on.
  surge: never
