# Qwen3.5-9B, with its encoder, on one GPU of 40 GB or more.
model: Qwen/Qwen3.5-9B
gateway:
  # A picture costs a token for each 32 × 32 pixels, so this caps one at 4,096 tokens. The model
  # reasons only for requests that ask for it with chat_template_kwargs.
  args:
    - --max-pixels=4194304
    - '--default-chat-template-kwargs={"enable_thinking": false}'
encoder:
  colocate: true
llm:
  args: [--require-kernels, --session-len=65536]
  # There is no second GPU to start an upgraded pod on.
  surge: never
