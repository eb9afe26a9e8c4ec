"""Fault injection for the processes of a `Job`.

The fault named by $FAULT is triggered once: just before a file is renamed to a path that matches
$FAULT_PATTERN, after $FAULT_SKIP earlier matches. A worker that opens `poison.jpg` gets a segmentation fault.

$FAULT_DIRECTORY receives three logs: `opened` (the images that workers open), `reached` (each match of the
pattern) and `triggered` (the match that triggered the fault). A file named `resume` there ends a pause.
"""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

LOG_DIRECTORY = Path(os.environ["FAULT_DIRECTORY"])
DRIVER_PID = int(os.environ.setdefault("FAULT_DRIVER", str(os.getpid())))
SKIP_COUNT = int(os.environ.get("FAULT_SKIP", 0))


def kill_job():
    os.killpg(DRIVER_PID, signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def kill_scheduler():
    """Kill the scheduler, which is the oldest child of this worker's supervisor."""
    import psutil

    siblings = psutil.Process().parent().children()
    siblings = [process for process in siblings if "resource_tracker" not in str(process.cmdline())]
    scheduler = min(siblings, key=lambda process: (process.create_time(), process.pid))
    scheduler.kill()


def wait_for_resume():
    while not (LOG_DIRECTORY / "resume").exists():
        time.sleep(0.02)


FAULTS = {
    "kill job": kill_job,
    "kill driver": lambda: (os.kill(DRIVER_PID, signal.SIGKILL), wait_for_resume()),
    "kill worker": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill supervisor": lambda: (os.kill(os.getppid(), signal.SIGKILL), wait_for_resume()),
    "kill scheduler": lambda: (kill_scheduler(), wait_for_resume()),
    "interrupt": lambda: (os.killpg(DRIVER_PID, signal.SIGINT), wait_for_resume()),
    "pause": wait_for_resume,
}


def append_log(name, line):
    with (LOG_DIRECTORY / name).open("a") as file:
        file.write(f"{line}\n")


def handle_audit_event(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".jpg") and os.getpid() != DRIVER_PID:
        append_log("opened", Path(arguments[0]).name)
        if Path(arguments[0]).stem == "poison":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
    elif event == "os.rename" and re.search(os.environ.get("FAULT_PATTERN", "$^"), str(arguments[1])):
        match_id = f"{os.getpid()} {time.monotonic_ns()}"
        append_log("reached", match_id)
        if (LOG_DIRECTORY / "reached").read_text().splitlines().index(match_id) == SKIP_COUNT:
            append_log("triggered", match_id)
            FAULTS[os.environ["FAULT"]]()


def install_audit_hook():
    sys.addaudithook(handle_audit_event)
