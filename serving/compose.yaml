# Written by `tfexport bundle`. In this folder:
#
#   docker compose up --build
services:
  "gpt2-base-en":
    build: .
    image: "gpt2-base-en:1"
    restart: unless-stopped
    # TF-Serving has no authentication, so the ports stay on loopback.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    mem_limit: 5632m
    # config/start.sh ends the server as soon as its requests are answered.
    stop_grace_period: 315s
