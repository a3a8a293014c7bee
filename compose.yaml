# The three services on one machine with NVIDIA GPUs. The encoder shares the first rank's GPU.
#   MODEL=OpenGVLab/InternVL3-8B-hf TP=1 docker compose up --build
name: chiasm

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:exec"]
  volumes: ["cache:/cache"]
  environment: [HF_TOKEN]
  stop_grace_period: 45s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        from urllib.request import ProxyHandler, build_opener
        build_opener(ProxyHandler({})).open("http://127.0.0.1:23338/readyz")
    interval: 10s
    start_period: 1h

x-gpu-service: &gpu-service
  <<: *service
  build:
    context: .
    target: gpu
    args:
      CUDA: ${CUDA:-13}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  gateway:
    <<: *service
    build: {context: ., target: gateway}
    command:
      - chiasm-gateway
      - &model ${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
      - --host=0.0.0.0
      - --llm=llm:23335
      - &monitor --monitor=0.0.0.0:23338
    environment: [HF_TOKEN, CHIASM_API_KEYS]
    # BIND=0.0.0.0 opens it to other machines. Set CHIASM_API_KEYS first.
    ports: ["${BIND:-127.0.0.1}:23333:23333", "${BIND:-127.0.0.1}:23334:23334"]
    # So that it stops first, and its requests can finish.
    depends_on: [llm]

  llm:
    <<: *gpu-service
    command:
      - chiasm-llm
      - *model
      - --listen=0.0.0.0:23335
      - --tp=${TP:-1}
      - --encoder=encoder:23336
      - --wait-for-encoder
      - *monitor
    shm_size: 8gb
    depends_on: [encoder]

  encoder:
    <<: *gpu-service
    command: [chiasm-encoder, *model, "--listen=0.0.0.0:23336", *monitor]

volumes:
  cache:
