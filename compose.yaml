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
    command: serve ${MODEL:-} --host 0.0.0.0 ${SGL_EAGLE_API_KEY:+--api-key=$SGL_EAGLE_API_KEY} ${FLAGS:-}
    ports:
      - "${BIND:-127.0.0.1}:${PORT:-30000}:30000"
    environment:
      - HF_TOKEN
      - SGL_EAGLE_API_KEY
      - NCCL_P2P_DISABLE
    volumes:
      - cache:/cache
      - downloads:/cache/huggingface
      - ${MODELS:-models}:/models:ro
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
  downloads:
  models:
