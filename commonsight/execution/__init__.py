"""Running work on Dask: the cluster, the executor, retries, progress and partitioned tables."""
