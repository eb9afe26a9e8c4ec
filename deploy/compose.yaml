# Prefect, Dask and an S3 store on one machine. docs/deploy.md says how to start and use it.
# This Dask cluster has no key, so it publishes no port. The other two have one, and publish on loopback alone.
name: commonsight

x-environment: &environment
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: commonsight
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set S3_PASSWORD}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  PREFECT_API_URL: http://prefect-server:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set PREFECT_PASSWORD}

x-service: &service
  image: commonsight
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: *environment

x-healthcheck: &healthcheck
  interval: 5s
  retries: 60

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    working_dir: /data
    entrypoint: []
    # Only the S3 gateway listens beyond the container.
    command: >-
      weed server -dir=. -ip=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=256 -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: commonsight
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set S3_PASSWORD}
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  prefect-server:
    <<: *service
    # As `prefect server start`, but a request waits for the database when a run is writing to it.
    command: uvicorn --factory commonsight.orchestration.prefect_app:create_app --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set PREFECT_PASSWORD}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui  # By default it writes beside its own code.
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/home/commonsight/.prefect"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  dask-scheduler:
    <<: *service
    command: dask scheduler --port 8786 --no-dashboard --dashboard-address 127.0.0.1:8787
    environment: {}

  dask-worker:
    <<: *service
    command: >-
      dask worker tcp://dask-scheduler:8786 --nthreads 1 --memory-limit 4GiB
      --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on:
      dask-scheduler: {condition: service_started}
    deploy: {replicas: 2}

  # Makes the bucket and the work pool, registers prefect.yaml, and ends.
  setup:
    <<: *service
    build: {context: .., dockerfile: deploy/Dockerfile}
    restart: "no"
    command:
      - sh
      - -ec
      - |
        python -c "import s3fs; s3fs.S3FileSystem().makedirs('commonsight', exist_ok=True)"
        prefect work-pool create commonsight --type process --overwrite
        prefect --no-prompt deploy --all
    volumes: ["./prefect.yaml:/home/commonsight/prefect.yaml:ro"]
    depends_on:
      s3: {condition: service_healthy}
      prefect-server: {condition: service_healthy}

  prefect-worker:
    <<: *service
    command: prefect worker start --pool commonsight
    depends_on:
      setup: {condition: service_completed_successfully}

volumes:
  s3:
  prefect:
