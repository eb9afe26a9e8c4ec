"""A user who has no home and cannot write to the installation, as in a container run with `--user`."""

import os
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from commonsight.base.user_directories import create_private_directory
from commonsight.errors import CommonsightError
from commonsight.storage.weights import _fetch_from_hub
from commonsight.vision.encoders.dino.encoder import PRESETS
from tests.support.processes import find_free_port

UID = 54_321  # No account has it.
# The user can read whatever root can, because Python and the checkout may be in root's home.
AS_USER = [
    *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
PRINT_KERNEL_CACHE_PATH = """
from commonsight.vision.localise.proposal_kernels import find_largest_components
print(find_largest_components.stats.cache_path)
"""


@pytest.fixture
def shared_directory():
    """The only directory that the user can write to. It is world-writable, like /tmp."""
    if not shutil.which("setpriv") or subprocess.run([*AS_USER, "true"], capture_output=True).returncode:
        pytest.skip("only root can run a process as another user")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o1777)
        yield Path(directory)


@pytest.fixture
def start_as_user(start_python, shared_directory):
    def start_job(*arguments, **variables):
        unset_variables = {
            name: None for name in os.environ if name.startswith(("HF_", "XDG_", "NUMBA_", "PREFECT_"))
        }
        env = (
            unset_variables | {"HOME": None, "TMPDIR": str(shared_directory), "PYTHONPATH": None} | variables
        )
        return start_python(*arguments, env=env, launcher=AS_USER, cwd=shared_directory)

    return start_job


@pytest.fixture
def hub():
    """A model hub that serves the default weights, and the list of its downloads."""
    preset = next(iter(PRESETS.values()))
    weights, downloads = _fetch_from_hub(preset).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith(".safetensors") else 404)
            self.send_header("X-Repo-Commit", preset.revision)
            self.send_header("ETag", "weights")
            self.send_header("Content-Length", len(weights) if self.path.endswith(".safetensors") else 0)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.path.endswith(".safetensors"):
                downloads.append(self.path)
                self.wfile.write(weights)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


@pytest.mark.prefect
def test_discover_is_recorded_and_keeps_its_caches_private(start_as_user, shared_directory, crawl, hub):
    ui = start_as_user("-m", "commonsight", "ui", "--port", find_free_port())
    images = shutil.copytree(crawl.batches[0], shared_directory / "images")
    substitute_home = shared_directory / f"commonsight-{UID}"
    endpoint, downloads = hub
    assert str(substitute_home) in ui.read_first_line()
    # Both timeouts overflow epoll unless they are clamped.
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    hub_environment = {"HF_ENDPOINT": endpoint, **timeouts}

    job = start_as_user("-m", "commonsight", "discover", images, "--store", "store", **hub_environment)
    assert (job.wait_for_exit(), job.read_lines("err")) == (0, [])
    assert len((shared_directory / "store/results.csv").read_text().splitlines()) == 13
    classify_job = start_as_user(
        "-m", "commonsight", "classify", images, "--store", "store", HF_ENDPOINT=endpoint, HOME="/"
    )
    assert (classify_job.wait_for_exit(), len(downloads)) == (0, 1), classify_job.read_lines("err")

    ui.send_interrupt()
    assert ui.wait_for_exit() == 0
    assert b"commonsight-classify" in b"".join(
        file.read_bytes() for file in substitute_home.glob("prefect/prefect.db*")
    )
    assert list(substitute_home.glob(".cache/numba/*/*.nbc"))
    assert (substitute_home.stat().st_uid, substitute_home.stat().st_mode & 0o777) == (UID, 0o700)
    assert {path.name for path in shared_directory.iterdir()} == {"images", "store", substitute_home.name}


@pytest.mark.slow
def test_a_cache_that_another_user_made_is_not_used(start_as_user, shared_directory):
    foreign_cache = shared_directory / f"commonsight-{UID}"
    foreign_cache.mkdir()
    foreign_cache.chmod(0o777)
    job = start_as_user("-c", PRINT_KERNEL_CACHE_PATH)
    assert (job.wait_for_exit(), job.read_lines("out")) == (0, ["None"])
    assert (
        f"{foreign_cache} belongs to another user"
        in start_as_user("-m", "commonsight", "ui", "--port", find_free_port()).read_error()
    )
    assert not list(foreign_cache.iterdir())


def test_a_link_or_a_group_writable_directory_is_not_private(tmp_path):
    (tmp_path / "link").symlink_to(create_private_directory(tmp_path / "closed"))
    create_private_directory(tmp_path / "open").chmod(0o770)
    for name in ("link", "open"):
        with pytest.raises(CommonsightError, match="open to others"):
            create_private_directory(tmp_path / name)
