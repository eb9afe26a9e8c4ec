"""The error message of a failed download of weights."""

import traceback

import huggingface_hub
import pytest

from commonsight.errors import CommonsightError
from commonsight.storage import weights
from commonsight.vision.encoders.dino.encoder import PRESETS

TOKEN = "hf_" + "hunter2" * 5


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (
            "403 for url 'https://cdn.test/m?Expires=1&Signature=hunter2' (denied)",
            "https://cdn.test/m?… (denied)",
        ),
        ("Max retries exceeded with url: /m?X-Amz-Signature=hunter2", "with url: /m?…"),
        ("cannot reach http://user:hunter2@proxy.test:3128", "http://proxy.test:3128"),
        ("Illegal header value b'Bearer my hunter2\\n'", "Illegal header value b'Bearer …"),
        (f"invalid token {TOKEN} for hf_hub_download", "invalid token … for hf_hub_download"),
        ("Connection refused\nAuthorization: hunter2", "(OSError: Connection refused)"),
    ],
)
def test_download_error_reports_the_root_cause_without_secrets(cause, expected, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise RuntimeError("the download failed") from OSError(cause)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(weights, "hf_hub_download", fail_download)
    with pytest.raises(CommonsightError) as caught:
        weights.CheckpointSource().load(PRESETS["normal"], {})
    assert expected in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
