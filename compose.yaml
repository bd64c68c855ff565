# docker compose up           serves on the CPU, at http://localhost:8000
# docker compose up cuda      or tpu
# MODEL is a hub id, or /models/NAME for a folder in ./models.
x-server: &server
  command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0]
  # Only this machine can connect. Before widening that, set MESHWRIGHT_API_KEY.
  ports: ["127.0.0.1:${PORT:-8000}:8000"]
  environment: [HF_TOKEN, MESHWRIGHT_API_KEY]
  volumes: ["cache:/cache", "./models:/models:ro"]
  stop_grace_period: 130s # Longer than the server's own time to drain.
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
    start_period: 20m

services:
  cpu:
    <<: *server
    build: {context: ., target: cpu}
  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: ., target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  tpu:
    <<: *server
    profiles: [tpu]
    build: {context: ., target: tpu}
    privileged: true

volumes:
  cache:
