# Written by `tfexport bundle`. In this folder:
#
#   docker compose up --build
#
# Put your changes in compose.override.yaml, which Compose reads too.
services:
  "gpt2-base-en":
    build: .
    image: "gpt2-base-en:0170d4931695ff4d"
    restart: unless-stopped
    # TF-Serving has no authentication, so the ports stay on loopback.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    mem_limit: 7424m
    # config/start.sh ends the server as soon as its requests are answered.
    stop_grace_period: 360s
