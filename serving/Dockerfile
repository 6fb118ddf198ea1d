# An image that holds one export. From the folder that holds `out/` and `serving/`:
#
#   docker build -f serving/Dockerfile -t tfexport-model .
#   docker run --rm --init -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 tfexport-model
#
# The model is served under the name `model`. Leave --enable_batching off: with it, one malformed
# request can fail other callers or abort the server.
FROM tensorflow/serving:2.20.0

ARG OUT=out
COPY ${OUT} /models/model
COPY serving/config /config

USER 65534:65534
EXPOSE 8500 8501
ENTRYPOINT ["tensorflow_model_server"]
CMD ["--port=8500", \
     "--rest_api_port=8501", \
     "--model_config_file=/config/models.config", \
     "--monitoring_config_file=/config/monitoring.config", \
     "--enable_grpc_healthcheck_service=true", \
     "--rest_api_timeout_in_ms=300000", \
     "--grpc_max_threads=128"]
