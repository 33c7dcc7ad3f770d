# docker compose -f docker/compose.yaml up --build
name: bulkhead

services:
  bulkhead:
    image: bulkhead:cpu
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      - BULKHEAD_ADMIN_KEY
      - HF_TOKEN
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    volumes:
      - home:/home/bulkhead
    shm_size: 1g
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Open streams have 30 s to finish, and the server needs a few more to end.
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Whoever reaches the port may look, and there is no account with a well-known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/bulkhead.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  home:
  prometheus:
