# One image for the command line, Dask and Prefect. From the repository's root:
#   docker build -f deploy/Dockerfile -t commonsight .
FROM python:3.15-slim

COPY pyproject.toml README.md LICENSE NOTICE /src/
COPY commonsight /src/commonsight
RUN pip install --no-cache-dir /src && useradd --create-home --uid 1000 commonsight

ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false
USER 1000
WORKDIR /home/commonsight

# The demo leaves the weights and the compiled kernels in the image. A volume inherits .prefect's owner.
RUN commonsight demo /tmp/demo && rm -r /tmp/demo && mkdir -p .prefect

CMD ["commonsight", "--help"]
