"""Run compose.yaml without Docker, each service on its own simulated host, and run `discover` on it.

    sudo -E env "PATH=$PATH" python deploy/rehearse.py

A host is a network and a mount namespace. It sees the machine's files read-only, as a container sees its
image, and can write only to a private /tmp. The network has no external route, and all processes exit with
this script. Needs Linux, `ip`, `unshare`, `wget`, SeaweedFS's `weed`, and the weights (run
`commonsight demo` once), none of them under /tmp.
"""

import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from huggingface_hub.constants import HF_HUB_CACHE

DEPLOY_DIRECTORY = Path(__file__).resolve().parent
STEP_TIMEOUT = 600  # Seconds for any one step. Each worker has to compile the kernels.

# Run in a new mount namespace, so the mounts change for that host alone.
ISOLATION_SCRIPT = """
findmnt -rno TARGET | grep -vE '^/(proc|sys|dev)(/|$)' | xargs -n1 mount -o remount,bind,ro
mount -t tmpfs none /tmp && mount -t tmpfs none /dev/shm && echo ready && exec sleep infinity
"""
UPLOAD_SCRIPT = """
import sys, s3fs
from commonsight.synthetic import draw_collection
images = draw_collection(f"drawn-{sys.argv[1]}", per_category=int(sys.argv[2]), seed=int(sys.argv[1]))
s3fs.S3FileSystem().put(f"{images}/*", "commonsight/images/")
"""
CHECK_RESULTS_SCRIPT = """
import sys, pandas, s3fs
from distributed import Client
results = pandas.read_csv("s3://commonsight/store/results.csv")
print(results["status"].value_counts().to_dict(), "in", results["category"].nunique(), "categories")
assert len(results) == len(s3fs.S3FileSystem().ls("commonsight/images"))
assert results["category"].nunique() == 3
with Client("tcp://dask-scheduler:8786") as client:
    task_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
print("Tasks done by each worker:", task_counts)
assert len(task_counts) == 2 and all(task_counts.values())
"""
CHECK_SERVERS_SCRIPT = """
import httpx
assert "<html" in httpx.get("http://prefect-server:4200", follow_redirects=True).text
assert httpx.get("http://s3:8333/commonsight/store/results.csv").status_code == 403
assert httpx.post("http://prefect-server:4200/api/flow_runs/filter").status_code == 401
"""


def run_command(command: str) -> None:
    subprocess.run(shlex.split(command), check=True)


class Host:
    """A service's namespaces, held open by a sleeping process, on the bridge at 10.77.0.`number`."""

    def __init__(self, name: str, number: int, environment: dict[str, str]) -> None:
        unshare_command = ["unshare", "--net", "--mount", "sh", "-ec", ISOLATION_SCRIPT]
        self.process = subprocess.Popen(unshare_command, stdout=subprocess.PIPE)
        if not (self.process.stdout and self.process.stdout.readline()):
            sys.exit(f"cannot make the namespaces for {name}")
        self.environment = environment
        run_command(f"ip link add host{number} type veth peer name eth0 netns {self.process.pid}")
        run_command(f"ip link set host{number} master bridge0 up")
        for ip_arguments in ("link set lo up", f"addr add 10.77.0.{number}/24 dev eth0", "link set eth0 up"):
            self.run(["ip", *ip_arguments.split()])
        self.run(["ip", "route", "add", "default", "dev", "eth0"])  # Dask finds its own address by this.
        self.run(["cp", str(DEPLOY_DIRECTORY / "prefect.yaml"), "."])

    def start(self, command: list[str], **options) -> subprocess.Popen[bytes]:
        nsenter_command = [
            "nsenter",
            f"--target={self.process.pid}",
            "--net",
            "--mount",
            "env",
            "--chdir=/tmp",
        ]
        return subprocess.Popen(nsenter_command + command, env=self.environment, **options)

    def run(self, command: list[str]) -> None:
        if self.start(command).wait(STEP_TIMEOUT):
            sys.exit(f"failed: {shlex.join(command)}")

    def wait_until_healthy(self, health_check: list[str]) -> None:
        deadline = time.monotonic() + STEP_TIMEOUT
        while self.start(health_check, stderr=subprocess.DEVNULL).wait():
            if time.monotonic() > deadline:
                sys.exit(f"the health check still fails after {STEP_TIMEOUT} s: {shlex.join(health_check)}")
            time.sleep(1)


def start_services(log_directory: Path) -> dict[str, Host]:
    """Start the services in file order, each once the previous is healthy or done. Return hosts by name."""
    password = secrets.token_hex()
    services = yaml.safe_load(
        re.sub(r"\$\{.*?\}", password, (DEPLOY_DIRECTORY / "compose.yaml").read_text())
    )["services"]
    replica_names = [
        name
        for name, service in services.items()
        for _ in range(service.get("deploy", {}).get("replicas", 1))
    ]
    host_entries = [f"10.77.0.{number} {name}" for number, name in enumerate(replica_names, 1)]
    (log_directory / "hosts").write_text("\n".join(["127.0.0.1 localhost", *host_entries, ""]))
    run_command(f"mount --bind {log_directory / 'hosts'} /etc/hosts")
    run_command("ip link add bridge0 up type bridge")

    image_environment = dict(re.findall(r"(\w+)=(\w+)", (DEPLOY_DIRECTORY / "Dockerfile").read_text()))
    image_environment |= {"PATH": os.environ["PATH"], "HOME": "/tmp", "HF_HUB_CACHE": HF_HUB_CACHE}
    hosts = {}
    for number, name in enumerate(replica_names, 1):
        service, command = services[name], services[name]["command"]
        print(f"Starting {name} at 10.77.0.{number}", flush=True)
        host = hosts[name] = Host(name, number, image_environment | service["environment"])
        command = shlex.split(command) if isinstance(command, str) else command
        with (log_directory / f"{name}-{number}.log").open("wb") as log:
            process = host.start(command, stdout=log, stderr=log)
        if "healthcheck" in service:
            host.wait_until_healthy(service["healthcheck"]["test"][1:])
        if service["restart"] == "no" and process.wait(STEP_TIMEOUT):
            sys.exit(f"{name} failed")
    return hosts


def run_rehearsal() -> None:
    log_directory = Path(tempfile.mkdtemp(prefix="commonsight-rehearsal-"))
    print(f"The services' logs are in {log_directory}", flush=True)
    hosts = start_services(log_directory)
    client_host = hosts["setup"]
    client_host.run(["touch", "mine"])
    hosts["dask-worker"].run(
        ["sh", "-c", f"test ! -e /tmp/mine && test ! -w {shlex.quote(str(DEPLOY_DIRECTORY))}"]
    )

    print("A first run, from the command line", flush=True)
    client_host.run(["python", "-c", UPLOAD_SCRIPT, "0", "16"])
    discover = "commonsight discover s3://commonsight/images --store s3://commonsight/store"
    client_host.run([*discover.split(), "--scheduler", "tcp://dask-scheduler:8786"])
    client_host.run(["python", "-c", CHECK_RESULTS_SCRIPT])

    print("More images, and a run of the deployment on the Prefect worker", flush=True)
    client_host.run(["python", "-c", UPLOAD_SCRIPT, "1", "4"])
    client_host.run(["prefect", "deployment", "run", "commonsight-discover/nightly", "--watch"])
    client_host.run(["python", "-c", CHECK_RESULTS_SCRIPT])
    client_host.run(["python", "-c", CHECK_SERVERS_SCRIPT])
    print("The rehearsal passed.")


if __name__ == "__main__":
    if os.getpid() == 1:
        run_rehearsal()
    else:  # Restart as PID 1 of a new PID namespace, so that all other processes are killed when it exits.
        unshare_command = "unshare --net --mount --pid --mount-proc --kill-child"
        os.execvp("unshare", [*unshare_command.split(), sys.executable, __file__])
