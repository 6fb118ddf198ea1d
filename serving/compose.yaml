# Serves ../out, or the folder in TFEXPORT_OUT, under the name `model`, and follows new versions:
#
#   docker compose -f serving/compose.yaml up
services:
  model:
    image: tensorflow/serving:2.20.0
    init: true
    restart: unless-stopped
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --monitoring_config_file=/config/monitoring.config
      - --enable_grpc_healthcheck_service=true
      - --rest_api_timeout_in_ms=300000
      - --grpc_max_threads=128
    # TF-Serving has no authentication, so the ports stay on loopback.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - type: bind
        source: ${TFEXPORT_OUT:-../out}
        target: /models/model
        read_only: true
      - type: bind
        source: ./config
        target: /config
        read_only: true
