"""Real MindSpore programs under `kbuild run`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kbuild.machine import usable_cores
from tests.support.building import KBUILD, statuses, wait_for
from tests.support.running import PROGRAMS, ROOT, TRAIN, backends, counts, run
from tests.support.servers import free_ports

FAILING = '[backends.broken]\ntargets = ["cpu"]\ncommand = ["false", "{info}"]\n[kernels]\n"Fused_Exp_*" = "broken"'


@pytest.mark.thorough
def test_mindspores_own_fusion_trains_as_unfused_and_custom_ops_go_to_akg(project, any_mindspore_python):
    train = [any_mindspore_python, TRAIN, "perceptron", "lstm"]
    unfused = map(json.loads, subprocess.check_output(train, cwd=project.tmp, text=True).splitlines())
    (*fused, custom), tally, err = run(project, "--fuse", "--fusion=mindspore", "--", *train, "custom")
    for ours, theirs in zip(fused, unfused, strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=2e-5)
    assert "will be split" not in err and tally["failed"] == 0 and tally["built"] > 30
    assert custom["losses"][-1] < custom["losses"][0]
    infos = [info.read_text() for info in project.root.glob("akg_kernel_meta/*.info")]
    assert sum('"name":"Custom"' in info for info in infos) == 1 and not any("MatMul" in info for info in infos)
    assert sorted(backends(project.root)) == ["akg", *["native"] * (tally["built"] - 1)]
    wait_for(lambda: not project.processes())


@pytest.mark.thorough
def test_cut_and_stale_kernels_are_built_again_in_each_folder(project, mindspore_python):
    command = ("--", mindspore_python, PROGRAMS, "small", "elsewhere")
    folders = (project.root, project.root / "elsewhere")
    assert run(project, "--fuse", "--verify", *command)[1] == {
        "built": 2,
        "cached": 0,
        "already in place": 0,
        "failed": 0,
    }
    for folder in folders:
        cut = next(folder.glob("akg_kernel_meta/*.json"))
        cut.write_bytes(cut.read_bytes()[:20])
    assert run(project, "--fuse", *command)[1] == {"built": 0, "cached": 2, "already in place": 0, "failed": 0}
    project.env["KBUILD_CPU"] = "x86-64-v2"
    assert run(project, "--fuse", *command)[1] == {"built": 2, "cached": 0, "already in place": 0, "failed": 0}
    built = [json.loads(path.read_bytes()) for folder in folders for path in folder.glob("akg_kernel_meta/*.json")]
    assert [facts["target"]["cpu"] for facts in built] == ["x86-64-v2"] * 2


@pytest.mark.thorough
def test_it_says_when_fusion_was_off(project, mindspore_python):
    assert "fusion was off" in run(project, "--", mindspore_python, PROGRAMS, "small")[2].splitlines()[-1]


def test_one_parameter_as_two_inputs(project, mindspore_python):
    project.env["MS_DEV_GRAPH_KERNEL_FLAGS"] = "--enable_expand_ops=AssignAdd"
    programs = ("one_parameter_twice", "fuse", "one_parameter_twice")
    unfused, _, fused = run(project, "--", mindspore_python, PROGRAMS, *programs)[0]
    assert list(project.root.glob("akg_kernel_meta/*Exp*AssignAdd*.so"))
    assert fused == pytest.approx(unfused, rel=1e-4, abs=1e-5)


@pytest.mark.thorough
def test_one_build_serves_every_batch_size_and_static_kernels_serve_v2(project, any_mindspore_python):
    command = ("--", any_mindspore_python, PROGRAMS, "batches", "v2", "dynamic_batches", "sizes_worked_out")
    (unfused, _, fused, _), tally, err = run(project, *command)
    assert fused["losses"] == pytest.approx(unfused["losses"], rel=2e-5)
    assert set(unfused["kernels"]) == {0} and len(set(fused["kernels"])) == 1
    assert "will be split" not in err and backends(project.root) == ["native"] * tally["built"]
    dynamic = [
        path.name for path in project.root.glob("akg_kernel_meta/*.info") if "symbolic_shape" in path.read_text()
    ]
    assert len(dynamic) > 5 and any("ReduceSum" in name for name in dynamic)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_one_build_serves_a_transformer_at_twenty_lengths(project, any_mindspore_python):
    (unfused, fused), tally, _ = run(project, "--", any_mindspore_python, PROGRAMS, "lengths", "dynamic_lengths")
    assert fused["losses"] == pytest.approx(unfused["losses"], rel=1e-4) and len(fused["losses"]) == 20
    assert tally["built"] > 5 and not tally["failed"] and len(set(fused["kernels"])) == 1


@pytest.mark.thorough
def test_four_ranks_in_one_folder_train_though_a_kernel_fails(project, mindspore_python):
    project.configure(FAILING)
    project.env["PATH"] = f"{Path(mindspore_python).parent}{os.pathsep}{project.env['PATH']}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = (
        "--worker_num=4",
        "--local_worker_num=4",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
        "--join=True",
    )
    with project.start("run", "--fuse", "--", "msrun", *ranks, PROGRAMS, "rank") as process:
        tally = counts(process.communicate(timeout=600)[1])
    losses = [json.loads((project.root / f"trained-{rank}").read_text()) for rank in range(4)]
    assert all(one == pytest.approx(losses[0]) for one in losses) and losses[0][0] == max(1, usable_cores() // 4)
    assert tally["failed"] == 1 and tally["built"] > 1
    assert "FAILED Fused_Exp_" in "".join(log.read_text() for log in project.root.glob("worker_*.log"))


@pytest.mark.thorough
def test_data_parallel_training_gives_the_plain_losses(project, mindspore_python):
    project.env["PATH"] = f"{Path(mindspore_python).parent}{os.pathsep}{project.env['PATH']}"
    found = []
    for flags, port in zip(((), ("--fuse",)), free_ports(2)):
        ranks = "--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={port}"
        done = project.run("run", *flags, "--", "msrun", *ranks, "--join=True", PROGRAMS, "data_parallel")
        found.append([x for rank in range(2) for x in json.loads((project.root / f"trained-{rank}").read_text())])
    assert found[1] == pytest.approx(found[0], rel=1e-4) and "6 of 10 traces of eager code ran compiled" in done.stderr


@pytest.mark.thorough
def test_a_rank_that_outlives_kbuild_run_is_still_served(project, mindspore_python):
    (project.src / "akg_kernel_meta").mkdir()
    cut = project.src / "akg_kernel_meta/Fused_Add_12345678901234.json"
    cut.write_text("{")
    project.env["MS_COMPILER_CACHE_PATH"] = str(project.src)
    detached = 'exec 3<&0; (read -r _ <&3; exec "$@") &'
    with project.start(
        "run", "--fuse", "sh", "-c", detached, "sh", mindspore_python, PROGRAMS, "small", stdin=-1
    ) as run:
        assert run.wait(60) == 0
        out, err = run.communicate(timeout=600)
    assert out == "null\n", err
    assert backends(project.src) == ["native"] and not cut.exists()


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.thorough(installed=False)
def test_a_program_attaches_without_the_wrapper(project, mindspore_python, installed):
    """Where kbuild cannot be imported, it prints the code that attaches it."""
    printed = f"exec(__import__('subprocess').check_output({[*KBUILD, 'run', '--attach', '--fuse']!r}))"
    program = f"import runpy; runpy.run_path({str(PROGRAMS)!r}, run_name='__main__')"
    command = [mindspore_python, "-c", f"import mindspore; {printed}; {program}", "small"]
    if installed:
        command = [
            sys.executable,
            "-c",
            "import kbuild, subprocess, sys; kbuild.attach('--fuse'); subprocess.run(sys.argv[1:])",
        ]
        command += [mindspore_python, PROGRAMS, "small"]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=600)
    assert done.stdout == "null\n" and counts(done.stderr)["built"] == 1, done.stderr
    wait_for(lambda: not project.processes())


def test_the_quick_sweep(mindspore_python, is_thorough):
    sweep = [sys.executable, ROOT / "scripts/sweep", "--quick", "--python", mindspore_python]
    sweep += [] if is_thorough else ["--flags=plan,kbuild"]
    done = subprocess.run(sweep, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    tally = json.loads(done.stdout.splitlines()[-1])
    assert tally["agrees"] > 60 and tally["kernels"] > 10


@pytest.mark.thorough
def test_a_custom_kernel_outlives_its_compiler_and_its_folder_can_be_rebuilt(project, mindspore_python):
    command = ("--", mindspore_python, TRAIN, "custom")
    (first,), _, _ = run(project, *command)
    assert statuses(project.kernels("rebuild", "akg_kernel_meta", "--force")).popitem()[1] == "built"
    (project.root / "bin").mkdir()
    (project.root / "bin/nvcc").symlink_to("/bin/true")
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
    assert run(project, *command)[1]["already in place"] == 1
    project.env["PATH"] = f"{project.root}/bin"
    (again,), _, err = run(project, *command)
    assert again["losses"] == first["losses"] and "is kept as it is" in err and "g++ is not on PATH" in err


@pytest.mark.thorough(any_mindspore_python="2.7.1")
def test_sizes_that_do_not_broadcast_fail_by_name(project, any_mindspore_python):
    project.env["MS_DEV_GRAPH_KERNEL_FLAGS"] = "--enable_dynamic_shape_fusion"
    (raised,), _, err = run(project, "--fuse", "--", any_mindspore_python, PROGRAMS, "short_mask")
    assert raised.startswith("sizes do not fit: the kernel Fused_") and re.search(r"kernel Fused_\w+ .*\[2, 64\]", err)


@pytest.mark.thorough(any_mindspore_python="2.10.0")
def test_a_child_has_all_the_cores_and_a_refused_workspace_raises(project, any_mindspore_python):
    programs = ("threads", "threads_of_a_child", "short_of_memory")
    (own, childs, raised), _, _ = run(project, "--fuse", "--", any_mindspore_python, PROGRAMS, *programs)
    assert own == childs == usable_cores() and re.match(r"out of memory: the kernel Fused_MatMul.* workspace", raised)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.thorough
def test_a_notebooks_cell_may_run_twice_and_warns_if_it_is_too_late(project, mindspore_python, is_late):
    cell = f"exec(__import__('subprocess').check_output({[*KBUILD, 'run', '--attach', '--fuse']!r}))"
    load = f"import sys; sys.path.append({str(PROGRAMS.parent)!r}); import programs; programs.ms.set_context(mode=0)"
    early = "programs.fuse(); programs.Small()(programs.ms.Tensor(programs.X))" if is_late else "pass"
    program = f"{load}; {early}; {cell}; {cell}; programs.Small()(programs.ms.Tensor(programs.X[:2]))[0].asnumpy()"
    done = subprocess.run([mindspore_python, "-c", program], cwd=project.root, env=project.env, capture_output=True)
    last = done.stderr.decode().splitlines()[-1]
    assert done.returncode == 0 and (b"needs a restart" in done.stderr) == ("own server built" in last) == is_late
    assert bool(counts(last)["built"]) != is_late


def test_flags_in_a_jit_config_are_seen(project, mindspore_python):
    run(project, "--fuse", "--", mindspore_python, PROGRAMS, "with_jit_config")
    names = " ".join(path.name for path in project.root.glob("akg_kernel_meta/*.so"))
    assert "Mul" in names and "Exp" not in names
