# Written by `tfexport bundle`. compose.yaml has this image's name, whose tag follows its content.
#
# Leave --enable_batching off: the graph batches requests itself, after it has checked them.
FROM tensorflow/serving:2.20.0

COPY --chown=65534:65534 models/gpt2_base_en/1 /models/gpt2_base_en/1
COPY --chown=65534:65534 config /config

ENV MALLOC_ARENA_MAX=2
USER 65534:65534
EXPOSE 8500 8501
ENTRYPOINT ["sh", "/config/start.sh", "tensorflow_model_server", \
    "--port=8500", \
    "--rest_api_port=8501", \
    "--model_config_file=/config/models.config", \
    "--monitoring_config_file=/config/monitoring.config", \
    "--enable_grpc_healthcheck_service=true", \
    "--allow_version_labels_for_unavailable_models=true", \
    "--rest_api_timeout_in_ms=300000", \
    "--rest_api_num_threads=320", \
    "--grpc_channel_arguments=grpc.max_connection_age_ms=30000", \
    "--max_num_load_retries=0", \
    "--grpc_max_threads=320", \
    "--tensorflow_inter_op_parallelism=8"]
