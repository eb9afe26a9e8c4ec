# Runs `discover` each night on a Prefect work pool. Register it with `prefect deploy --all`.
name: commonsight

# The flow is installed with the package, so a worker has no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /tmp

deployments:
  - name: nightly
    entrypoint: commonsight.flows.deployment.scheduled_discover
    parameters:
      sources: [s3://commonsight/images]
      store: s3://commonsight/store
      scheduler: tcp://dask-scheduler:8786  # Or any other setting of `discover`, spelled as in Python.
    schedules:
      - {cron: "0 3 * * *", timezone: UTC}
    # The store's lock keeps runs apart. Prefect's limit would not survive a restart of the server.
    concurrency_limit: null
    work_pool: {name: commonsight}
