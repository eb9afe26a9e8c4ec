"""Loading of network weights, from a directory that the user specifies or from the Hugging Face hub."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
lazy from huggingface_hub import constants, hf_hub_download

from commonsight.base.arrays import Floats, Ints
from commonsight.base.hub import configure_hub_client
from commonsight.base.user_directories import (
    create_private_directory,
    expand_home,
    get_fallback_home,
    is_writable,
)
from commonsight.base.userinfo import USERINFO_PATTERN
from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import RuntimeSettings, Settings
from commonsight.vision.encoders.base import Checkpoint, Encoder, Identity
from commonsight.vision.encoders.siglip.encoder import DOWNLOAD_MEGABYTES, Siglip
lazy from commonsight.vision.encoders.sam import segmenter
lazy from commonsight.vision.encoders.sam.segmenter import Segmenter
lazy from commonsight.vision.localise.instances import PROMPT_COUNT, SEGMENTER_SIDE

WEIGHTS_FILE = "model.safetensors"
# The secrets that the message of a failed request can quote.
_SECRET_PATTERN = re.compile(
    r"(?<=\?)\S+"  # The query of a signed download URL.
    r"|(?<=Bearer ).+"  # An Authorization header, which the HTTP client quotes if it is malformed.
    r"|\bhf_(?:oauth_|jwt_)?[A-Za-z0-9]{20}[\w.-]*"  # An access token.
)

log = logging.getLogger(__name__)


class _SafetensorsCheckpoint:
    """A `Checkpoint` in a safetensors file."""

    def __init__(self, path: Path) -> None:
        self._file: Any = safe_open(path, "numpy")

    def __getitem__(self, name: str) -> Floats:
        return np.asarray(self._file.get_tensor(name))

    def read_rows(self, name: str, rows: Ints) -> Floats:
        """Read only the given `rows` of the matrix `name`."""
        matrix = self._file.get_slice(name)
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        return np.concatenate([matrix[row : row + 1] for row in unique_rows.tolist()])[inverse]

    def has_tensor(self, name: str, tensor: Floats | None) -> bool:
        """Return whether the tensor `name` exists and, unless `tensor` is None, is equal to `tensor`."""
        return name in self._file.keys() and (tensor is None or np.array_equal(self[name], tensor))  # noqa: SIM118


@dataclass(frozen=True)
class CheckpointSource:
    """Loads checkpoints from `directory`, or from the hub if that is None."""

    directory: str | None = None
    option: str = "--weights"  # The option that sets `directory`, for error messages.
    megabytes: int = 0  # The download size to announce, or 0 for no announcement.

    def load(self, identity: Identity, expected: Mapping[str, Floats | None]) -> Checkpoint:
        """Open the checkpoint of the network `identity`. Raise unless it has the `expected` tensors."""
        path = self._resolve_path(identity, WEIGHTS_FILE)
        try:
            checkpoint = _SafetensorsCheckpoint(path)
        except (OSError, SafetensorError, TypeError) as error:
            raise UsageError(
                f"cannot read {path} ({error}); {self._format_remedy(identity, WEIGHTS_FILE)}"
            ) from None
        if not all(checkpoint.has_tensor(name, tensor) for name, tensor in expected.items()):
            raise UsageError(f"{path} holds another model; {self._format_remedy(identity, WEIGHTS_FILE)}")
        return checkpoint

    def read(self, identity: Identity, name: str) -> bytes:
        """Return the bytes of the file `name`, which is published with the checkpoint of `identity`."""
        path = self._resolve_path(identity, name)
        if not path.is_file():
            raise UsageError(f"there is no {path}; {self._format_remedy(identity, name)}")
        return path.read_bytes()

    def _resolve_path(self, identity: Identity, name: str) -> Path:
        if not self.directory:
            return _fetch_from_hub(identity, name, self)
        path = expand_home(self.directory)
        if path.is_dir():
            return path / name
        # The option may name the weights file itself. Other files are then in the same directory.
        return path if name == WEIGHTS_FILE else path.with_name(name)

    def _format_remedy(self, identity: Identity, name: str) -> str:
        origin = f"huggingface.co/{identity.repository}"
        return f"{self.option} must name a directory that holds {name} from {origin}"


def check_encoder(settings: Settings, stored_identity: list[str]) -> None:
    """Raise `UsageError` if `settings` select another encoder than the store's `stored_identity`, if any."""
    if not stored_identity:
        return
    identity = list(create_encoder(settings).identity)
    if stored_identity != identity:
        raise UsageError(
            f"this store's features are from {' '.join(stored_identity).strip()}, and these settings "
            f"give those of {' '.join(identity).strip()}; use a new store"
        )


def create_encoder(settings: Settings) -> Encoder:
    """Create the image encoder that `settings` select."""
    regions = settings.model.to_stored()["regions"]
    source = CheckpointSource(settings.runtime.weights)
    return settings.model.encoder_type(settings.model.quality, regions, settings.runtime.device, source)


def create_siglip(settings: RuntimeSettings) -> Siglip:
    """Create the SigLIP encoder of images and texts, with the device and the weights in `settings`."""
    source = CheckpointSource(settings.text_weights, "--text-weights", DOWNLOAD_MEGABYTES)
    return Siglip(settings.device, source)


def create_segmenter(settings: RuntimeSettings) -> Segmenter:
    """Create the SAM segmenter, with the device and the weights in `settings`."""
    source = CheckpointSource(settings.mask_weights, "--mask-weights", segmenter.DOWNLOAD_MEGABYTES)
    return segmenter.Segmenter(settings.device, source, SEGMENTER_SIDE, PROMPT_COUNT)


def _fetch_from_hub(
    identity: Identity, name: str = WEIGHTS_FILE, source: CheckpointSource = CheckpointSource()
) -> Path:
    """Return the local path of the file `name` of the network `identity`, downloading it if not cached."""
    configure_hub_client()

    # Checking the cache directly saves a third of a second of imports, in every worker of every run.
    cache = Path(constants.HF_HUB_CACHE)
    repository_directory = "models--" + identity.repository.replace("/", "--")
    cached_file = Path(repository_directory, "snapshots", identity.revision, name)
    if not os.access(cache / cached_file, os.R_OK) and not is_writable(cache):
        cache = create_private_directory(get_fallback_home()) / ".cache/huggingface/hub"
    if os.access(cache / cached_file, os.R_OK):
        return cache / cached_file

    if source.megabytes and name == WEIGHTS_FILE:
        log.warning("Downloading %s (%s MB), once only.", identity.repository, f"{source.megabytes:,}")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not is_writable(constants.HF_XET_CACHE):  # The hub's downloader keeps its logs there.
        fallback_home = create_private_directory(get_fallback_home())
        os.environ["HF_XET_CACHE"] = str(fallback_home / ".cache/huggingface/xet")
    # The hub's client raises if its token file is inaccessible. The weights are public, and need no token.
    token = None if os.access(constants.HF_TOKEN_PATH, os.R_OK) else os.environ.get("HF_TOKEN", False)
    try:
        downloaded_file = hf_hub_download(
            identity.repository, name, revision=identity.revision, cache_dir=cache, token=token
        )
        return Path(downloaded_file)
    except Exception as error:
        message = (
            f"cannot download the weights ({_format_cause(error)}); put {name} from "
            f"huggingface.co/{identity.repository} in a directory and name it with {source.option}"
        )
        if source.option == "--weights":
            message += ", or use --features sift, which needs none"
        # A chained exception would put the unredacted message in logged tracebacks.
        raise CommonsightError(message) from None


def _format_cause(error: BaseException) -> str:
    """Return the class and the first message line of the root cause of `error`, with secrets redacted."""
    while error.__cause__ and str(error.__cause__):
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    redacted_line = _SECRET_PATTERN.sub("…", USERINFO_PATTERN.sub("", first_line))
    return f"{type(error).__name__}: {redacted_line}"
