"""The flows, and their recording on Prefect. They wire stages, and compute nothing."""
