"""Run Python and the command line as a user does: in a subprocess, or through `main` in this process."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from commonsight.cli import main

PROGRESS_LINE = re.compile(r"[\w ]+: .* a second, [\d:]+ left")


def wait_until(condition, timeout=120):
    """Poll `condition` for up to `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)
    return value


def build_unprivileged_script(script):
    """Return Python source that runs `script` as `nobody` if this process is root, or else as this user.

    The first paragraph of `script` must hold its imports. They run before privileges are dropped, because
    Python may be installed in root's home directory.
    """
    imports, _, body = script.strip().partition("\n\n")
    drop_privileges = "os.setgroups([]); os.setgid(65534); os.setuid(65534)" if os.geteuid() == 0 else ""
    return f"import os, encodings.idna\n{imports}\n{drop_privileges}\n{body}"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Job:
    """A Python subprocess in its own session, like a shell's job, with its output in `directory`.

    `startup/fault_injection.py` describes the `fault` parameters. A value of None in `env` unsets a variable.
    """

    def __init__(
        self, directory, arguments, fault="", fault_pattern="$^", fault_skip=0, env=(), launcher=(), **options
    ):
        self.directory = directory
        fault_variables = {
            "FAULT": fault,
            "FAULT_PATTERN": fault_pattern,
            "FAULT_SKIP": str(fault_skip),
            "FAULT_DIRECTORY": str(directory),
        }
        env = {**os.environ, **fault_variables, **dict(env)}
        options.setdefault("preexec_fn", _restore_sigint)
        with (directory / "out").open("w") as stdout, (directory / "err").open("w") as stderr:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, *map(str, arguments)],
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                **options,
            )

    def read_lines(self, name):
        """Return the lines of `out`, `err` or a fault injection log, without progress lines."""
        path = self.directory / name
        lines = path.read_text().splitlines() if path.exists() else []
        return [line for line in lines if not PROGRESS_LINE.fullmatch(line)]

    def read_first_line(self):
        """Wait for the first line of standard output, and return it."""
        wait_until(lambda: self.read_lines("out") or self.process.poll() is not None)
        assert self.read_lines("out"), self.read_lines("err")
        return self.read_lines("out")[0]

    def list_processes(self):
        """Return the job's running processes, orphans included. They are identified by $FAULT_DIRECTORY."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FAULT_DIRECTORY") == str(self.directory)
        ]

    def list_listening_addresses(self):
        """Return the `(ip, port)` pairs on which the job's processes listen."""
        return {
            connection.laddr
            for process in self.list_processes()
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

    def list_listening_ips(self):
        return {address.ip for address in self.list_listening_addresses()}

    def send_interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def wait_for_exit(self):
        """Wait until all of the job's processes have exited, and return the exit status."""
        status = self.process.wait(240)
        wait_until(lambda: not self.list_processes(), 30)
        return status

    def read_error(self, status=1):
        """Assert that the job exits with `status` and one error line, and return that line."""
        assert self.wait_for_exit() == status, self.read_lines("err")
        [line] = self.read_lines("err")
        assert line.startswith("commonsight: error: ")
        return line

    def kill_processes(self):
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def _restore_sigint():
    """Restore the default SIGINT handler. pytest in the background ignores it, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _manage_jobs(tmp_path_factory):
    """A function that starts a `Job` from Python's arguments. The jobs are killed at teardown."""
    jobs = []

    def start_job(*arguments, **options):
        jobs.append(Job(tmp_path_factory.mktemp("job"), arguments, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill_processes()


start_python = pytest.fixture(_manage_jobs, name="start_python")
start_module_python = pytest.fixture(_manage_jobs, name="start_module_python", scope="module")


@pytest.fixture
def start_cli(start_python):
    """A function that starts `python -m commonsight ARGUMENTS` and returns its `Job`."""
    return lambda *arguments, **options: start_python("-m", "commonsight", *arguments, **options)


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command line in this process, and returns `(status, stdout, stderr)`."""

    def run_main(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_main
