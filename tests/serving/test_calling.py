"""A built model, called from Python."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kbuild
from tests.support.serving import SCALE, some_tokens, tagged


@pytest.fixture(scope="module")
def tagger(built):
    return kbuild.load(built / "tagger.so")


def is_right(model, tokens):
    return all(np.array_equal(*pair) for pair in zip(model(tokens, SCALE), tagged(tokens), strict=True))


def test_inputs_in_order_or_by_name_at_any_size(tagger):
    assert all(is_right(tagger, some_tokens(*shape)) for shape in ((1, 1), (3, 17), (40, 300)))
    assert is_right(tagger, some_tokens(5, 4).T)
    named = tagger(scale=[0.5], tokens=[[1, 2]])
    assert type(named) is tuple and np.array_equal(named[1], tagged([[1, 2]])[1])


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (([[1]],), TypeError, "takes tokens, scale"),
        ((np.ones((1, 1), np.int64), SCALE), TypeError, "'tokens' must be of int32, not int64"),
        (([[1.5]], SCALE), TypeError, "'tokens' must be of int32"),
        (([1], SCALE), ValueError, "'tokens' must have 2 axes"),
        ((some_tokens(1, 0), SCALE), ValueError, "axis 1 of the input 'tokens' must be at least 1"),
        (([[1]], [1.0, 2.0]), ValueError, r"'scale' must have the shape \[1\], not \[2\]"),
        (([[10]], SCALE), IndexError, "out of range.*Default/Gather"),
    ],
)
def test_a_wrong_input_is_named(tagger, inputs, error, message):
    with pytest.raises(error, match=message):
        tagger(*inputs)
    assert is_right(tagger, some_tokens(2, 2))


def test_two_states_do_not_mix(built):
    counter = kbuild.load(built / "counter.so")
    with pytest.raises(TypeError, match=r"model\.open"):
        counter([1, 1])
    one, other = counter.open(), counter.open()
    assert [state([1, 1])[0].tolist() for state in (one, one, other)] == [[20, 30], [30, 40], [20, 30]]
    one.reset()
    assert [state([0, 0])[0].tolist() for state in (one, other)] == [[10, 20], [20, 30]]


def test_calls_from_four_threads_are_right_and_memory_stays_flat(tagger, is_thorough):
    requests = [(tokens, tagged(tokens)[1]) for tokens in (some_tokens(1 + n % 5, 1 + n * 7, n) for n in range(50))]

    def serve(rounds):
        return all(np.array_equal(tagger(tokens, SCALE)[1], sums) for tokens, sums in requests * rounds)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, [5] * 4))
        before = psutil.Process().memory_info().rss
        assert all(pool.map(serve, [500 if is_thorough else 50] * 4))
        assert psutil.Process().memory_info().rss - before < 2 << 20


def test_a_forked_worker_serves_and_nothing_heavy_is_imported(built):
    program = """if True:
        import os, sys, kbuild
        model, tokens = kbuild.load(sys.argv[1]), [[1] * 5000] * 20
        first = model(tokens, [1.0])[1]
        if not os.fork():
            os._exit(int((model(tokens, [1.0])[1] != first).any()))
        print(os.wait()[1], *{"llvmlite", "mindspore", "google"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program, built / "tagger.so"], timeout=60) == b"0\n"


def cut(pattern):
    return lambda folder, facts: os.truncate(path := next(folder.glob(pattern)), path.stat().st_size - 1)


def swap_weights(folder, facts):
    shutil.copy(*(next(folder.glob(f"{name}.*.safetensors")) for name in ("counter", "tagger")))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("tagger.*.safetensors"), "are cut"),
        (cut("tagger.so"), "is cut"),
        (cut("tagger.*.runtime"), "is cut"),
        (swap_weights, "do not match"),
        (lambda folder, facts: (folder / facts["model"]["weightsFile"]).unlink(), "weights .* cannot be read"),
        (lambda folder, facts: facts["model"].update(version=2), "later release"),
        (lambda folder, facts: facts["target"]["features"].extend(["sve2", "avx512vl"]), "CPU lacks"),
        (lambda folder, facts: facts["target"].update(arch="riscv64"), "built for riscv64"),
    ],
)
def test_files_that_do_not_fit_are_named(built, tmp_path, damage, cause):
    folder = shutil.copytree(built, tmp_path / "copy")
    damage(folder, facts := json.loads((folder / "tagger.json").read_bytes()))
    (folder / "tagger.json").write_text(json.dumps(facts))
    with pytest.raises(kbuild.KbuildError, match=cause):
        kbuild.load(folder / "tagger.so")
