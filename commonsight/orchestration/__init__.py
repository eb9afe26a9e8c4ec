"""Prefect: recording runs, deployments, the schedule runner and the server."""
