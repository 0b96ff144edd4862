# One server, with Prometheus and a Grafana dashboard. docs/deploy.md describes it.
name: shardline

services:
  shardline:
    image: shardline:cpu
    build:
      context: ../..
      target: cpu
    # A variable without a value is passed on if the shell has it.
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      REVISION:
      # `tgi`, the default, suits TGI's clients, and `openai` suits OpenAI's.
      API_DIALECT:
      API_KEY:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8080:80
    volumes:
      - models:/data
    # Longer than the 90 seconds that requests get to finish.
    stop_grace_period: 2m
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardline.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/shardline.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/shardline.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/shardline.json:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
