"""Builds on a real scheduler and two real workers."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import kbuild
from tests.support.building import description, statuses, wait_for
from tests.support.servers import LOOPBACK, free_ports

pytestmark = pytest.mark.usefixtures("starting_seaweed")
ROOT = Path(__file__).parents[3]
PATIENT = "--cluster-timeout=60"


def on(dask):
    return f"--cluster={dask.address}", PATIENT


def built_locally(project, *flags, backends="one", **options):
    project.kernels("build", "src", "-o", "local", "--no-cache", f"--backend={backends}", *flags, **options)
    return project.published(project.root / "local")


def lanes(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return {event["args"]["name"] for event in events if event["ph"] == "M"} - {"kbuild"}


def hang(project, name):
    """A job that runs until it is killed. Gives a function that waits for its compiler's process."""
    note = project.root / f"{name}.pid"
    project.describe(name, one={"shell": f"echo $$ > {note}.new; mv {note}.new {note}; exec sleep 600"})
    return lambda: wait_for(note.exists) and psutil.Process(int(note.read_text()))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_native_kernels_are_for_the_host_that_asks_and_are_verified_there(project, dask):
    for number in range(12):
        project.describe(f"k{number}", number)
    kernels = project.build(*on(dask), "--verify", "--trace=trace.json", backends="native")
    assert {(kernel["status"], kernel["verdict"]) for kernel in kernels.values()} == {("built", "verified")}
    assert project.published() == built_locally(project, backends="native")
    assert project.published() != built_locally(project, backends="native", env=dask.environment)
    events = json.loads((project.root / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    for phase, hosts in (("compile", {"left", "right"}), ("verify", {"worker"})):
        places = [names[event["tid"]].split()[0] for event in events if event.get("cat") == phase]
        assert len(places) == 12 and set(places) <= hosts


def test_quick_jobs_travel_in_batches_to_every_worker(project, dask):
    from distributed import Client

    for number in range(400):
        project.describe(f"k{number}", number, one={"sleep": 0.004})
    with Client(dask.address, timeout=60) as client:

        def finished():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

        before = finished()
        project.build(*on(dask), "--trace=trace.json")
        assert 4 <= finished() - before < 200
    assert project.calls() == []
    assert {lane.split()[0] for lane in lanes(project.root / "trace.json")} == {"left", "right"}
    assert project.published() == built_locally(project)


def test_backends_compete_and_pass_on_byproducts_and_rebuild_works(project, dask):
    for number in range(4):
        project.describe(f"k{number}", number, one={"leave": {"graph": "g"}}, two={"facts": {"blockDim": 4}})
    kernels = project.build(*on(dask), "--select=block-dim", backends="one,two")
    assert {kernel["backend"] for kernel in kernels.values()} == {"two"}
    project.describe("k1", 99, one={"leave": {"graph": "h"}}, two={"facts": {"blockDim": 4}})
    kernels = project.kernels("rebuild", "out", "--backend=one,two", "--select=block-dim", *on(dask))
    assert [name for name, status in statuses(kernels).items() if status == "built"] == ["k1"]
    assert project.calls() == []
    assert project.published() == built_locally(project, "--select=block-dim", backends="one,two")


def test_a_crash_a_hang_or_greed_costs_one_job_and_no_worker(project, dask):
    for number in range(40):
        project.describe(f"k{number}", number)
    project.describe("segfault", one={"signal": "SIGSEGV"})
    project.describe("killed", one={"signal": "SIGKILL"})
    project.describe("greedy", one={"megabytes": 200, "sleep": 600})
    project.describe("loud", one={"fail": "no tiling fits", "log": "tried 4x4"})
    hang(project, "hung")
    kernels = project.build(*on(dask), "--timeout=4", "--memory=100M")
    errors = {name: kernel["error"] for name, kernel in kernels.items() if kernel["status"] == "failed"}
    expected = {"segfault": "signal 11", "killed": "signal 9", "greedy": "memory budget", "hung": "timed out after 4 s"}
    assert errors.keys() == {*expected, "loud"}
    assert all(text in errors[name] for name, text in expected.items()), errors
    assert "no tiling fits" in errors["loud"] and "tried 4x4" in errors["loud"]
    assert not psutil.pid_exists(pid := int((project.root / "hung.pid").read_text())) or is_gone(psutil.Process(pid))
    assert "Remove worker" not in dask.log("scheduler")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_jobs_end_with_their_build_and_do_not_hold_back_their_batch(project, dask, number):
    for count in range(60):
        project.describe(f"k{count}", count, one={"log": " " * (count * 10)})
    compiler = hang(project, "hung")  # of middling size, so it is neither first nor last
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background job ignores it
    with project.start("build", "src", "-o", "out", "--backend=one", *on(dask), **heeding) as build:
        wait_for(lambda: len(list(project.out.glob("k*.json"))) == 60)
        running = wait_for(lambda: _alive(compiler))
        build.send_signal(number)
        assert build.wait(60) in (128 + number, -number)
    wait_for(lambda: is_gone(running) and not project.processes())


def _alive(find):
    try:
        return None if is_gone(process := find()) else process
    except psutil.NoSuchProcess:
        return None


def test_a_job_goes_only_where_the_backend_is_the_same(project, dask):
    script = 'k=${0##*/}; k=$1/${k%.info}; echo {} > "$k.json"; echo > "$k.so"'
    command = json.dumps(["sh", "-c", script, "{info}", "{out}"])
    project.configure(f'[backends.mycc]\ntargets = ["cpu"]\ncommand = {command}\nenv = ["MYCC_FLAGS"]')
    for number in range(6):
        project.describe(f"k{number}", number)
    for flags, worker in (({}, "left"), ({"MYCC_FLAGS": "-O3"}, "right")):
        project.build(*on(dask), "--trace=trace.json", backends="mycc", env=project.env | flags)
        assert {lane.split()[0] for lane in lanes(project.root / "trace.json")} == {worker}
    kernels = project.build(*on(dask), backends="mycc", env=project.env | {"MYCC_FLAGS": "-O0"})
    for kernel in kernels.values():
        assert "no worker of the cluster has the same backend 'mycc'" in kernel["error"]
        assert "and 1 more: it differs in environment MYCC_FLAGS" in kernel["error"]


def test_a_compiler_that_changes_on_a_worker_mid_build_builds_nothing_more(project, dask):
    script = project.root / "cc.sh"
    script.write_text(f"echo '# a new release' >> {script}; exit 1\n")
    project.configure(f'[backends.cc]\ntargets = ["cpu"]\ncommand = ["sh", "{script}"]')
    for number in range(12):
        project.describe(f"k{number}", number)
    kernels = project.build(f"--cluster={dask.address}", "--cluster-timeout=3", backends="cc")
    ran = script.read_text().count("\n# a new release")
    assert 1 <= ran <= 4
    assert sum(f"differs in file {script}" in kernel["error"] for kernel in kernels.values()) == 12 - ran


def test_the_library_builds_on_a_cluster(dask, tmp_path):
    report = kbuild.build(description("k"), tmp_path, cluster=dask.address, cluster_timeout=60, trace=tmp_path / "t")
    assert report.ok and {lane.split()[1] for lane in lanes(tmp_path / "t")} == {"native"}


def test_the_ready_configuration(project, dask, bucket):
    project.describe("k")
    flags = ["build", "src", "--config", ROOT / "configs/cluster.toml", "--no-cache", f"--remote-cache={bucket}"]
    flags += ["--remote-timeout=60", *on(dask)]
    assert statuses(project.kernels(*flags, "-o", "out")) == {"k": "built"}
    assert statuses(project.kernels(*flags, "-o", "second")) == {"k": "cached"}
    assert b"x86-64-v3" in project.published()["k.json"]


@pytest.mark.thorough
def test_mindspore_runs_on_kernels_from_the_cluster_and_then_from_the_store(project, dask, bucket, mindspore_python):
    def train(place):
        (project.root / place).mkdir()
        words = ["run", "--fuse", "--no-cache", f"--remote-cache={bucket}", "--remote-timeout=60", *on(dask)]
        done = project.run(
            *words, "--", mindspore_python, ROOT / "examples/models/train.py", "perceptron", cwd=project.root / place
        )
        assert done.returncode == 0 and "will be split" not in done.stderr, done.stderr
        counts = dict(map(reversed, re.findall(r"(\d+) (built|cached|failed)", done.stderr.splitlines()[-1])))
        return json.loads(done.stdout)["losses"], counts

    asked = dask.log("left").count("probe")
    losses, counts = train("first")
    assert int(counts["built"]) > 0 and dask.log("left").count("probe") > asked
    assert train("second") == (losses, {"built": "0", "cached": counts["built"], "failed": "0"})


@pytest.mark.thorough
def test_losing_a_foreman_then_a_worker_then_all_workers_then_the_scheduler(project, start_dask):
    def start(gate, *flags):
        for number in range(12):
            project.describe(f"k{number}", number, one={"until": str(project.root / gate)})
        calls.write_text("")
        build = project.start("build", "src", "-o", "out", "--backend=one", "--force", "--json", *flags)
        wait_for(lambda: len(calls.read_text().splitlines()) >= 2 * len(cluster.workers))
        return build

    def lose(name):
        worker = cluster.workers.pop(name)
        family = worker.children(recursive=True)
        worker.kill()
        wait_for(lambda: all(map(is_gone, family)))

    def finish(build, gate):
        (project.root / gate).touch()
        out, err = build.communicate(timeout=100)
        assert build.returncode == 0, err
        assert project.published() == built_locally(project)
        assert len(json.loads(out)["kernels"]) == 12

    with start_dask() as cluster:
        calls = cluster.folder / "calls"
        cluster.add_workers("first", "second", slots=2)
        cluster.wait_until_ready()
        with start("a foreman is lost", *on(cluster)) as build:
            for foreman in cluster.workers["first"].children():
                foreman.kill()
            finish(build, "a foreman is lost")

        with start("one is lost", *on(cluster)) as build:
            lose("first")
            finish(build, "one is lost")
        assert len(calls.read_text().splitlines()) == 14

        with start("all are lost", *on(cluster)) as build:
            lose("second")
            cluster.add_workers("third", slots=2)
            finish(build, "all are lost")

        with start("none comes", f"--cluster={cluster.address}", "--cluster-timeout=3") as build:
            lose("third")
            kernels = json.loads(build.communicate(timeout=100)[0])["kernels"]
        assert all("the cluster has had no worker for 3 s" in kernel["error"] for kernel in kernels)

        clients = cluster.log("scheduler").count("Receive client connection")
        with start("never", *on(cluster)) as build:
            wait_for(lambda: cluster.log("scheduler").count("Receive client connection") > clients)
            cluster.scheduler.kill()
            err = build.communicate(timeout=100)[1]
        assert build.returncode == 1 and f"the scheduler at {cluster.address} cannot" in err


def test_tls(project, start_dask):
    key, certificate = project.root / "key.pem", project.root / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kbuild -days 1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(certificate)}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings[f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY"] = str(key)
        settings[f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT"] = str(certificate)
    project.describe("k")
    with start_dask("tls", **settings) as cluster:
        cluster.add_workers("secure")
        cluster.wait_until_ready()
        refused = project.run("build", "src", "--backend=one", f"--cluster={cluster.address}")
        assert refused.returncode == 1 and "TLS" in refused.stderr
        assert statuses(project.build(*on(cluster), env=project.env | settings)) == {"k": "built"}


def test_an_unreachable_scheduler_is_an_error_only_when_there_is_a_job(project, extra):
    address = f"{LOOPBACK}:{free_ports(1)[0]}"
    project.describe("k")
    done = project.run("build", "src", "--backend=one", "--cluster", address, "--cluster-timeout=0.5")
    assert done.returncode == 1 and f"the scheduler at {address} cannot be reached" in done.stderr
    kernel = project.build("--cluster", address, "--cluster-timeout=0.5")["k"]
    assert kernel["status"] == "failed" and "cannot be reached" in kernel["error"]
    project.build()
    project.forget_output()
    assert statuses(project.build("--cluster", address)) == {"k": "cached"}


@pytest.mark.parametrize("how", ["paused", "stopped"])
def test_a_worker_that_takes_no_jobs_is_as_none(project, start_dask, how):
    from distributed import Client, Status

    project.describe("k")
    with start_dask() as cluster:
        cluster.add_workers("only")
        cluster.wait_until_ready()
        if how == "stopped":
            cluster.workers["only"].suspend()
        else:
            with Client(cluster.address, timeout=60) as client:
                client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused))
        assert "no worker" in project.build(f"--cluster={cluster.address}", "--cluster-timeout=3")["k"]["error"]


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_worker_with_a_wrong_clock_stays_in_the_trace(extra, skew):
    from kbuild.engine.cluster.batch_scheduler import on_our_clock
    from kbuild.engine.jobs import Outcome

    spans = [("parse", 101 + skew, 1), ("compile", 102 + skew, 5)]
    (_, first, _), (_, second, length) = on_our_clock({0: Outcome("built", spans=spans)}, 100, 110)[0].spans
    assert (first, second, length) == {-3600: (100, 101, 5), 0: (101, 102, 5), 3600: (104, 105, 5)}[skew]


def test_servers_listen_on_loopback_alone(dask, seaweed):
    for server in (*dask.started, *seaweed.started):
        connections = [one for member in (server, *server.children(recursive=True)) for one in _connections(member)]
        assert {end.ip for one in connections for end in (one.laddr, one.raddr) if end} == {LOOPBACK}


def _connections(process):
    return process.net_connections() if os.path.exists(f"/proc/{process.pid}") else []
