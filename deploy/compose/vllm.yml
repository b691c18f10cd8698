# docker compose -f docker-compose.yml -f deploy/compose/vllm.yml up
# VLLM_ARGS in .env adds flags, such as --tensor-parallel-size 4. See docs/vllm.md.
x-key: &key ${INTARSIA_ENGINE_API_KEY:-}  # or else the generated one

services:
  vllm:
    image: vllm/vllm-openai:v0.32.0
    entrypoint:
      - sh
      - -c
      - VLLM_API_KEY=$${VLLM_API_KEY:-$$(cat /secrets/INTARSIA_ENGINE_API_KEY)} exec vllm serve "$$@"
      - sh
    depends_on:
      secrets: {condition: service_completed_successfully}
    command: >-
      ${INTARSIA_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct} --port=8001
      --enable-prompt-embeds --enable-mm-embeds --enable-scale-out --skip-mm-profiling
      --structured-outputs-config.backend=guidance --enable-prompt-tokens-details --max-logprobs=21
      ${VLLM_ARGS:-}
    restart: unless-stopped
    shm_size: 16gb  # its ranks talk through shared memory
    environment:
      VLLM_API_KEY: *key
      VLLM_NO_USAGE_STATS: "1"
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["vllm:/root/.cache", "secrets:/secrets:ro"]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/health')"]
      interval: 10s
      start_period: 1h  # a first start downloads and compiles
      start_interval: 2s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  worker:
    environment:
      INTARSIA_BACKEND: vllm
      INTARSIA_ENGINE_URL: http://vllm:8001
      INTARSIA_ENGINE_API_KEY: *key
    depends_on:
      vllm: {condition: service_healthy}

volumes:
  vllm:
