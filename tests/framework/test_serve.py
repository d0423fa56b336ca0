import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kbuild.description import MAX_BYTES
from tests.support.building import KBUILD, assert_whole, description, wait_for
from tests.support.wire import Client, batch

HANGS = description("hangs", acts={"one": {"sleep": 600}})


def serve(project, *flags):
    return Client([*KBUILD, "serve", *flags], cwd=project.root, env=project.env)


def kernels(root):
    assert_whole(root / "akg_kernel_meta")
    return {path.stem for path in (root / "akg_kernel_meta").glob("*.json")}


def workers(client):
    return psutil.Process(client.process.pid).children()


def as_framework(project, script):
    """Runs a script that has started `client` as its own child, in its own folder."""
    start = (
        "import os, signal, time\nfrom tests.support.building import *\nfrom tests.support.wire import *\n"
        "client = Client([*KBUILD, 'serve', '--backend=one'], stderr=None)\n"
    )
    search = os.pathsep.join([project.env["PYTHONPATH"], str(Path(__file__).parents[2])])
    return subprocess.Popen(
        [sys.executable, "-c", start + script], cwd=project.root, env=project.env | {"PYTHONPATH": search}
    )


def test_a_bad_description_costs_only_itself(project):
    unknown = json.loads(description("Fused_Unknown"))
    unknown["op_desc"][0] |= {"name": "Frobnicate", "ptr_address": "Default/head-Dense/Frobnicate-op0_12"}
    bad = [
        json.dumps(unknown).encode(),
        b'{"op": "cut',
        b'{"op": "\xff\xfe"}',
        b'{"op": ' + b"[" * 100_000,
        description("../outside"),
        b'{"op": "' + b"x" * MAX_BYTES + b'"}',
    ]
    client = serve(project)
    client.build(description("before"), *bad, description("after"))
    client.build(description("later"))
    printed = client.leave()
    assert kernels(project.root) == {"before", "after", "later"}
    assert client.process.returncode == 0
    assert printed.count("FAILED") == len(bad)
    assert "Frobnicate" in printed and "layer: Default/head-Dense" in printed and "larger than the limit" in printed
    assert "Traceback" not in printed and not list(project.root.glob("outside*"))


def test_a_failure_is_told_at_once_with_a_command_that_repeats_it(project):
    failing = description("fails", acts={"one": {"fail": "out of registers"}})
    (project.root / "akg_kernel_meta").mkdir()
    (project.root / "akg_kernel_meta/fails.info").write_bytes(failing)
    client = serve(project, "--backend=one", "-j2")
    client.start_batch(batch(failing, description("slow", acts={"one": {"until": str(project.root / "go")}})))
    told = [client.process.stderr.readline() for _ in range(3)]
    assert "FAILED fails" in told[0] and "out of registers" in told[1]
    (project.root / "go").touch()
    assert client.reply() == "True"
    client.leave()
    assert "out of registers" in project.run(*told[2].split()[2:]).stderr


def test_batches_share_a_pool_that_leaves_when_idle(project):
    client = serve(project, "--backend=one", "-j1")
    note_worker = {"one": {"shell": f"echo $PPID >> {project.root}/workers"}}
    client.ask([*batch(description("a", acts=note_worker)), *batch(description("b", acts=note_worker))])
    first, second = (project.root / "workers").read_text().split()
    assert first == second
    wait_for(lambda: not workers(client))
    client.build(description("c"))
    client.leave()
    assert kernels(project.root) == {"a", "b", "c"}


def test_attributes_choose_the_folder_and_reach_the_backend(project):
    client = serve(project, "--backend=one")
    client.build(description("a"), compile_cache=f"{project.root}/my cache/", online_tuning=2)
    client.build(description("b"), compile_cache="relative")
    client.leave()
    assert b'"online_tuning": 2' in (project.root / "my cache/akg_kernel_meta/a.so").read_bytes()
    assert kernels(project.root / "relative") == {"b"}


def test_an_unwritable_folder_is_still_answered_true(project):
    (project.root / "akg_kernel_meta").touch()
    client = serve(project, "--backend=one")
    client.build(description("a"))
    assert "cannot be written" in client.leave()


def test_the_reply_comes_within_the_wait(project):
    client = serve(project, "--backend=one", "-j2")
    client.build(description("warms"))
    client.build(HANGS, description("quick"), wait=4)
    assert "FAILED hangs" in client.leave()
    assert kernels(project.root) == {"warms", "quick"}


def test_files_follow_the_frameworks_current_folder(project):
    script = "client.build(description('a')); os.chdir('src'); client.build(description('b')); client.leave()"
    assert as_framework(project, script).wait(60) == 0
    assert (kernels(project.root), kernels(project.src)) == ({"a"}, {"b"})


@pytest.mark.parametrize("busy", [False, True])
def test_it_ends_with_a_killed_framework_whose_fork_holds_the_pipes(project, busy):
    work = f"client.start_batch(batch({HANGS!r}))" if busy else "client.build(description('a'))"
    script = f"{work}\nif fork := os.fork(): open('fork', 'w').write(str(fork))\ntime.sleep(600)"
    framework = as_framework(project, script)
    fork = wait_for(lambda: (project.root / "fork").exists() and (project.root / "fork").read_text())
    wait_for(project.calls)
    framework.kill()
    wait_for(lambda: [process.pid for process in project.processes()] == [int(fork)])
    framework.wait()
    assert not list(project.tmp.iterdir())


def test_it_ends_when_the_pipes_close_during_a_build(project):
    client = serve(project, "--backend=one")
    client.start_batch(batch(HANGS))
    wait_for(project.calls)
    client.replies.close()
    client.leave()
    wait_for(lambda: not project.processes())


def test_the_framework_sees_end_of_file_when_it_is_killed(project):
    client = serve(project, "--backend=one")
    client.start_batch(batch(HANGS))
    wait_for(project.calls)
    client.process.kill()
    assert client.reply() is None
    client.leave()
    wait_for(lambda: not project.processes())


def test_ctrl_c_ends_a_batch_but_not_the_server(project):
    client = serve(project, "--backend=one")
    client.start_batch(batch(HANGS))
    wait_for(project.calls)
    client.process.send_signal(signal.SIGINT)
    assert client.reply() == "True"
    client.process.send_signal(signal.SIGINT)
    client.build(description("a"))
    client.leave()
    assert kernels(project.root) == {"a"}


def test_ranks_share_the_cores(project):
    cores = len(os.sched_getaffinity(0))
    held = {"one": {"until": str(project.root / "go")}}
    clients = [serve(project, "--backend=one") for _ in range(3)]
    for rank, client in enumerate(clients):
        client.start_batch(batch(*(description(f"k{rank}_{n}", acts=held) for n in range(cores + 1))))
    wait_for(lambda: all(map(workers, clients)) and len(project.calls()) > 0)
    (project.root / "go").touch()
    counts = []
    for client in clients:
        assert client.reply() == "True"
        counts.append(len(workers(client)))
    assert sum(counts) <= cores + len(clients) - 1
    for client in clients:
        client.leave()
    assert len(kernels(project.root)) == 3 * (cores + 1)


def test_a_descriptor_that_is_not_open(project):
    done = project.run("serve", "77", "78")
    assert done.returncode == 2 and "descriptor 77 is not open" in done.stderr
