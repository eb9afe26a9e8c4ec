"""Configuration of the Hugging Face hub client, for weights and for `hf://` sources."""

import os

lazy from huggingface_hub import constants

# The client passes its timeouts to epoll, which overflows above 2**31 - 1 ms.
MAX_TIMEOUT_SECONDS = 2_000_000


def configure_hub_client() -> None:
    """Disable telemetry by default and clamp the client's timeouts. Call this before any other use of it."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
