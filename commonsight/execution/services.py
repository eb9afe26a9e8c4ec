"""Child processes that exit when their parent does, even if the parent is killed.

A service is a module with a `main` function. It reads its arguments as one line of JSON from standard input,
prints one line when it is ready, and exits when standard input closes. Secrets can pass in both directions,
because no other user can read a pipe.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, NoReturn

from commonsight.base.telemetry import NO_TELEMETRY
from commonsight.errors import CommonsightError

# Seconds between checks of whether a service has exited.
EXIT_POLL_INTERVAL = 0.2
# How much of the end of a service's log is read to find its last line.
LOG_TAIL_BYTES = 1_000


@dataclass(frozen=True)
class Service:
    """The parent's handle on a running service."""

    title: str  # names the service in error messages
    process: subprocess.Popen[str]
    log_file: IO[str]

    def wait_until_ready(self) -> str:
        """Wait for the service's ready line and return it. Raise `CommonsightError` if it exits first."""
        assert self.process.stdout
        ready_line = self.process.stdout.readline().strip()
        if not ready_line:
            raise CommonsightError(self.format_failure("did not start"))
        return ready_line

    def wait(self) -> NoReturn:
        """Block until interrupted. Raise `CommonsightError` if the service exits first."""
        while self.process.poll() is None:  # On Windows, Ctrl-C cannot interrupt `Popen.wait`.
            time.sleep(EXIT_POLL_INTERVAL)
        raise CommonsightError(self.format_failure("stopped"))

    def format_failure(self, event: str) -> str:
        """Wait for the service to exit, and return "TITLE EVENT: " followed by the last line of its log."""
        was_killed = self.process.wait() < 0
        log_size = self.log_file.seek(0, os.SEEK_END)
        self.log_file.seek(max(log_size - LOG_TAIL_BYTES, 0))
        last_line = "" if was_killed else self.log_file.read().strip().rpartition("\n")[2]
        return f"{self.title} {event}: {last_line or 'it was killed'}"


@contextmanager
def start_service(
    title: str, module: str, arguments: Any, environment: Mapping[str, str]
) -> Iterator[Service]:
    """Run `module` as a service with the JSON-serialisable `arguments`, and stop it on exit.

    `environment` is added to this process's. The service logs to a temporary file, not to the terminal.
    """
    python_path = os.pathsep.join(filter(None, map(str, sys.path)))
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log_file,
        subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            env={**os.environ, **NO_TELEMETRY, **environment, "PYTHONPATH": python_path},
            text=True,
            # Only the parent must receive Ctrl-C. The first option is for POSIX, the second for Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        ) as process,
    ):
        assert process.stdin
        try:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            yield Service(title, process, log_file)
        finally:
            # Closing is not enough, because a fork of this process may hold the pipe open.
            with suppress(OSError), process.stdin:
                process.stdin.write("\n")
            process.wait()


class ParentConnection:
    """A service's connection to its parent. Creating it redirects standard output to standard error."""

    def __init__(self) -> None:
        # A buffered read could also consume the line that tells the service to stop.
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            self.arguments = json.loads(pipe.readline())
        self._input_descriptor = os.dup(0)
        self._output_descriptor = os.dup(1)
        os.dup2(2, 1)
        # On Windows, a library that inspects standard input on import hangs while a thread reads that pipe.
        with open(os.devnull) as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 0)

    def send_ready(self, line: str) -> None:
        """Send the `line` that `Service.wait_until_ready` returns."""
        os.write(self._output_descriptor, f"{line}\n".encode())

    def wait_for_stop(self) -> bool:
        """Block until the parent stops the service or dies. Return False if it died."""
        return bool(os.read(self._input_descriptor, 1))

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` in another thread when the parent stops the service or dies."""

        def wait_and_call() -> None:
            self.wait_for_stop()
            callback()

        threading.Thread(target=wait_and_call, daemon=True).start()
