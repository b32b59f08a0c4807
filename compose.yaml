# MODEL=moonshotai/Kimi-K2.5 FLAGS=--trust-remote-code SGL_EAGLE_API_KEY=... docker compose up --build
# docs/deployment.md lists the variables.
services:
  sgl-eagle:
    image: sgl-eagle
    build:
      context: .
      args:
        - SGLANG_IMAGE
    # Inside the container the server must listen on every address. `ports` decides who reaches it.
    command: serve ${MODEL:-} --host 0.0.0.0 ${FLAGS:-}
    ports:
      - "${BIND:-127.0.0.1}:${PORT:-30000}:30000"
    environment:
      - HF_TOKEN
      - HF_HUB_OFFLINE
      - SGL_EAGLE_API_KEY
      - SGL_EAGLE_ADMIN_API_KEY
      - NCCL_P2P_DISABLE
      - NCCL_P2P_LEVEL
    volumes:
      - cache:/cache
      - downloads:/cache/huggingface
      - ${MODELS:-models}:/models:ro
      - ${DATA:-data}:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    shm_size: 32gb
    ulimits:
      memlock: -1
    init: true
    # The server gives requests in flight 25 s, and then needs a moment to free the GPUs.
    stop_grace_period: 60s
    restart: on-failure:3

volumes:
  cache:
  data:
  downloads:
  models:
