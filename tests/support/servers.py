"""Real servers on loopback, for tests and benchmarks: Dask, and SeaweedFS as S3."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from tests.support.building import wait_for

LOOPBACK = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "KBUILDTESTACCESSKEY", "kbuild-test-secret-key"
READER_KEY = "KBUILDTESTREADERKEY"
PRIVATE, PUBLIC = "private", "public"  # buckets


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def aws_environment(endpoint, base=os.environ):
    """Leads boto to one loopback address, and away from the user's own settings and the instance metadata service."""
    inherited = {name: value for name, value in base.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    return inherited | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": LOOPBACK,
    }


class Servers(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.folder = folder
        self.started = []
        folder.mkdir(parents=True, exist_ok=True)

    def start(self, name, command, environment):
        with open(self.folder / f"{name}.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.started.append(psutil.Popen(list(map(str, command)), cwd=self.folder, env=environment, **streams))
        return self.started[-1]

    def until(self, condition):
        def holds():
            assert self.started[-1].poll() is None, "".join(
                log.read_text()[-2000:] for log in self.folder.glob("*.log")
            )
            return condition()

        return wait_for(holds, 120)

    def __exit__(self, *_):
        for process in self.started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()


class Dask(Servers):
    """`dask scheduler`, to which `add_workers` adds `dask worker`s."""

    def __init__(self, folder, environment, protocol="tcp"):
        super().__init__(folder)
        self.environment, self.protocol = dict(environment), protocol
        self.workers = {}
        self.address = f"{protocol}://{LOOPBACK}:{free_ports(1)[0]}"
        self.scheduler = self._dask("scheduler", "scheduler", {}, "--port", self.address.rpartition(":")[2])

    def add_workers(self, *names, slots=1, nanny=False, **variables):
        for name in names:
            words = [self.address, "--name", name, "--nthreads", slots, "--memory-limit", 0]
            words += ["--local-directory", self.folder, "--nanny" if nanny else "--no-nanny"]
            self.workers[name] = self._dask("worker", name, variables, *words)

    def wait_until_ready(self):
        self.until(lambda: all("Registered to" in self.log(name) for name in self.workers))
        self.until(lambda: "Scheduler at" in self.log("scheduler"))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _dask(self, role, name, variables, *words):
        local = [
            "--host",
            LOOPBACK,
            "--protocol",
            self.protocol,
            "--no-dashboard",
            "--dashboard-address",
            f"{LOOPBACK}:0",
        ]
        return self.start(name, [sys.executable, "-m", "dask", role, *local, *words], self.environment | variables)


class Seaweed(Servers):
    """Has the buckets `PRIVATE` and `PUBLIC`. Anyone may read the second, and `READER_KEY` may read both."""

    def __init__(self, folder):
        super().__init__(folder)
        services = [f"-{name}.port{kind}" for name in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")]
        ports = dict(zip(services, free_ports(len(services))))
        self._ports = list(ports.values())
        self.endpoint, self._filer = (f"http://{LOOPBACK}:{ports[f'-{name}.port']}" for name in ("s3", "filer"))
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}], "actions": actions}
            for key, actions in ((ACCESS_KEY, ["Admin", "Read", "Write", "List"]), (READER_KEY, ["Read", "List"]))
        ]
        users.append({"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]})
        (folder / "s3.json").write_text(json.dumps({"identities": users}))
        command = ["weed", "server", "-dir=.", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", "-master.telemetry=false"]
        command += [
            "-master.peers=none",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=64",
            "-volume.minFreeSpace=1MiB",
        ]
        command += ["-filer.localSocket=filer.sock", "-s3", "-s3.config=s3.json", "-s3.localSocket=s3.sock"]
        command += ["-s3.port.iceberg=0", *(f"{flag}={port}" for flag, port in ports.items())]
        self.server = self.start("weed", command, aws_environment(self.endpoint) | {"AWS_ACCESS_KEY_ID": ""})

    def wait_until_ready(self):
        for bucket in (PRIVATE, PUBLIC):
            self.until(lambda bucket=bucket: _succeeds(f"{self._filer}/buckets/{bucket}/ready", b"ready"))
        self.until(lambda: _succeeds(f"{self.endpoint}/{PUBLIC}/ready"))

    def __exit__(self, *_):
        super().__exit__()
        for port in self._ports:  # it has no flag for where these go
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink(missing_ok=True)


def _succeeds(url, upload=None):
    request = urllib.request.Request(url, upload, method="PUT" if upload else "GET")
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()
    except OSError:
        return False
    return True
