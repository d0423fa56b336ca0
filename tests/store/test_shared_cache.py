"""The shared cache, in a folder and on a real S3 server."""

import contextlib
import http.server
import json
import shutil
import stat
import subprocess
import sys
import threading
import time

import pytest

from tests.support.building import statuses, wait_for
from tests.support.servers import ACCESS_KEY, LOOPBACK, READER_KEY, SECRET_KEY

pytestmark = pytest.mark.usefixtures("starting_seaweed")
PATIENT = "--remote-timeout=60"


@pytest.fixture
def folder(extra, project):
    return project.root / "team's store"


@pytest.fixture(params=["folder", "bucket"])
def store(request):
    return request.getfixturevalue(request.param)


def describe(project, count, **acts):
    for number in range(count):
        project.describe(f"k{number}", number, **acts)


def on_a_new_machine(project, store, *flags, backends="one", **variables):
    """The statuses that a build with an empty cache and output folder gives, and its warnings."""
    for path in (project.out, project.cache):
        shutil.rmtree(path, ignore_errors=True)
    words = ["build", "src", "-o", "out", "--json", f"--backend={backends}", f"--remote-cache={store}", *flags]
    done = project.run(*words, env=project.env | variables)
    assert done.returncode == 0, done.stderr
    assert not any(secret in done.stdout + done.stderr for secret in (ACCESS_KEY, SECRET_KEY))
    warnings = [line for line in done.stderr.splitlines() if "warning" in line]
    return {kernel["status"] for kernel in json.loads(done.stdout)["kernels"]}, warnings


def test_a_second_machine_compiles_nothing(project, store):
    describe(project, 150)
    project.describe("large", one={"padding": 3 << 20})
    assert on_a_new_machine(project, store, PATIENT) == ({"built"}, [])
    built = project.published()
    assert len(project.calls()) == 151
    assert on_a_new_machine(project, store, PATIENT) == ({"cached"}, [])
    assert project.published() == built
    project.forget_output()
    assert set(statuses(project.build()).values()) == {"cached"}, "what was fetched is kept locally"
    assert project.calls() == []


def test_rebuild_uses_it(project, folder):
    describe(project, 2)
    on_a_new_machine(project, f"file://{folder}", PATIENT)
    (project.out / "k0.so").unlink()
    project.calls()
    project.kernels("rebuild", "out", "--backend=one", "--no-cache", f"--remote-cache={folder}", PATIENT)
    assert (project.out / "k0.so").exists() and project.calls() == []


def test_damaged_entries_are_built_again_and_replaced(project, folder):
    describe(project, 5)
    on_a_new_machine(project, folder, PATIENT)
    built = project.published()
    cut, empty, flipped, swapped, sound = sorted(folder.glob("v1/*/*"))
    cut.write_bytes(cut.read_bytes()[:-9])
    empty.write_bytes(b"")
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"!")
    swapped.write_bytes(sound.read_bytes())
    project.calls()
    on_a_new_machine(project, folder, PATIENT)
    assert len(project.calls()) == 4 and project.published() == built
    assert on_a_new_machine(project, folder, PATIENT) == ({"cached"}, [])


def test_a_folder_keeps_its_permissions_and_the_cache_commands_work_on_it(project, folder):
    folder.mkdir()
    folder.chmod(0o770)
    describe(project, 3)
    project.build(f"--remote-cache={folder}", PATIENT, umask=0o077)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o770, 0o660}
    assert project.run("cache", "gc", f"--cache-dir={folder}", "--cache-size=1").returncode == 0
    assert not list(folder.glob("v1/*/*"))


def test_read_only(project, folder):
    describe(project, 2)
    result, (warning,) = on_a_new_machine(project, folder, PATIENT, "--remote-read-only")
    assert result == {"built"} and "No such file or directory" in warning and not folder.exists()
    on_a_new_machine(project, folder, PATIENT)
    project.describe("new")
    assert on_a_new_machine(project, folder, PATIENT, "--remote-read-only") == ({"built", "cached"}, [])
    assert len(list(folder.glob("v1/*/*"))) == 2


def test_anonymous_and_read_only_credentials(project, bucket):
    public = bucket.replace("private", "public")
    nobody = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    describe(project, 2)
    on_a_new_machine(project, public, PATIENT)
    assert on_a_new_machine(project, public, PATIENT, "--remote-anonymous", **nobody) == ({"cached"}, [])
    result, (warning,) = on_a_new_machine(project, public, PATIENT, **nobody)
    assert result == {"built"} and "--remote-anonymous" in warning
    project.describe("new")
    result, (warning,) = on_a_new_machine(project, public, PATIENT, AWS_ACCESS_KEY_ID=READER_KEY)
    assert result == {"built", "cached"} and "could not be written: access is denied" in warning


@pytest.mark.parametrize(
    ("name", "variables", "cause"),
    [("absent", {}, "no such bucket"), ("private", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch")],
)
def test_a_store_that_refuses_costs_one_warning(project, bucket, name, variables, cause):
    describe(project, 100)
    result, (warning,) = on_a_new_machine(project, f"s3://{name}/kernels", PATIENT, **variables)
    assert result == {"built"} and cause in warning


def test_a_store_that_is_down_costs_one_warning(project, extra):
    describe(project, 100)
    result, (warning,) = on_a_new_machine(project, "s3://private/kernels")
    assert result == {"built"} and "its server cannot be reached" in warning


def test_a_store_that_stops_mid_build_costs_one_warning(project, seaweed, bucket):
    gate = project.root / "gate"
    describe(project, 20)
    for number in range(20):
        project.describe(f"late{number}", number, one={"until": str(gate)})
    flags = ["build", "src", "--backend=one", "--no-cache"]
    with project.start(*flags, "-o", "out", f"--remote-cache={bucket}", "--remote-timeout=3") as build:
        wait_for((project.root / "calls").exists)
        seaweed.server.suspend()
        try:
            gate.touch()
            err = build.communicate(timeout=100)[1]
        finally:
            seaweed.server.resume()
    assert build.returncode == 0 and err.count("warning") == 1 and "does not answer" in err
    project.kernels(*flags, "-o", "local")
    assert project.published() == project.published(project.root / "local")
    assert not project.processes()


@contextlib.contextmanager
def faulty_server(delay, status, code, recovers_after=None):
    """Gives its address and the requests that it has had. Its errors repeat the request's credentials."""
    requests, started = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # a client waits for "100 Continue" before it sends a body

        def do_GET(self):
            requests.append(self.path)
            time.sleep(delay)
            body = f"<Error><Code>{code}</Code><Message>{self.headers['Authorization']}</Message></Error>".encode()
            answer, started[:] = status, started or [time.monotonic()]
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if recovers_after and time.monotonic() > started[0] + recovers_after:
                answer, body = (200, b"") if self.command == "PUT" else (404, b"<Error><Code>NoSuchKey</Code></Error>")
                requests.append(f"{self.command} done {self.path}")
            with contextlib.suppress(OSError):
                self.send_response(answer)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("delay", "status", "code", "cause"),
    [(3, 404, "NoSuchKey", "too slow"), (0, 503, "SlowDown", "SlowDown"), (0, 403, ACCESS_KEY, "could not be read")],
)
def test_a_slow_or_faulty_store_is_soon_left_alone(project, extra, delay, status, code, cause):
    describe(project, 400)
    with faulty_server(delay, status, code) as (address, requests):
        flags = ["--log-level=debug", "--remote-timeout=1" if status != 403 else PATIENT]
        result, (warning,) = on_a_new_machine(project, "s3://private/k", *flags, AWS_ENDPOINT_URL=address)
    assert result == {"built"} and cause in warning
    assert 0 < len(requests) < 400


@pytest.mark.parametrize("patience", [60, 0.5])
@pytest.mark.thorough(patience=60)
def test_a_store_that_throttles_for_a_while_is_used_again(extra, project, patience):
    script = f"""
from kbuild.settings import Settings
from kbuild.store.shared import connect
store = connect(Settings(remote_cache="s3://private/k", remote_timeout={patience}), None)
for batch in range(12):
    keys = [f"{{batch:032}}{{number:032}}" for number in range(10)]
    store.fetch(keys)
    for key in keys:
        store.store(key, b"entry")
    print(*store.flush(), end="")
"""
    with faulty_server(0, 503, "SlowDown", recovers_after=3) as (address, requests):
        out = subprocess.check_output([sys.executable, "-c", script], env=project.env | {"AWS_ENDPOINT_URL": address})
    assert len({line for line in requests if line.startswith("PUT done")}) == 120
    assert any(line.startswith("GET done") for line in requests) and (b"SlowDown" in out) == (patience < 3)


def test_a_server_warns_once_and_does_not_ask_a_lost_store_for_each_batch(extra, project):
    with faulty_server(3, 404, "NoSuchKey") as (address, requests):
        script = """
from kbuild.settings import Settings
from kbuild.store.shared import connect
store = connect(Settings(remote_cache="s3://private/k", remote_timeout=1), None)
for batch in range(3):
    store.fetch(["a" * 64])
    store.store("a" * 64, b"")
    print(len(store.flush()))
    store.close()
"""
        out = subprocess.check_output([sys.executable, "-c", script], env=project.env | {"AWS_ENDPOINT_URL": address})
    assert out.split() == [b"1", b"0", b"0"] and len(requests) <= 1
