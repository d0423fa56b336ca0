"""Times the example models' products and convolutions, and attention, beside OpenBLAS and PyTorch (MKL and oneDNN).

Usage, in a Python that has kbuild and PyTorch: python -m benchmarks.bench_products [--cores N] [KIND...]

The sides take turns on the same cores and inputs. A ratio is the fastest peer's time over kbuild's: the median of the
turns, with the least and the greatest.
"""

import argparse
import ctypes
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import kbuild
from tests.support.attention import attention as described_attention
from tests.support.describe import Sketch

# Of each Dense layer: rows, inputs, outputs. It gives a product for its result and one for each gradient.
DENSE = [(512, 784, 1024), (512, 1024, 1024), (2048, 256, 256), (2048, 256, 1024), (2048, 1024, 256), (2048, 256, 2000)]
DENSE += [(128, 256, 1024), (1024, 624, 512), (512, 192, 576), (512, 576, 192)]
BATCHED = [(24, 128, 32, 128), (24, 128, 128, 32), (16, 128, 64, 128), (16, 128, 128, 64)]
# Of each convolution, likewise: batch, side, inputs, outputs, stride.
CONVOLUTIONS = [
    (32, 32, 32, 32, 1),
    (32, 16, 32, 64, 1),
    (16, 16, 64, 64, 1),
    (16, 8, 128, 128, 1),
    (16, 32, 32, 64, 2),
]
TURNS = 7


def products(np, torch):
    cases = [((), *x) for m, k, n in DENSE for x in ((m, k, n, 0, 1), (m, n, k, 0, 0), (n, m, k, 1, 0))]
    for batch, m, k, n, flip_a, flip_b in cases + [((b,), m, k, n, 0, int(k < n)) for b, m, k, n in BATCHED]:
        s = Sketch()
        a, b = s.input([*batch, *(m, k)[:: 1 - 2 * flip_a]]), s.input([*batch, *(k, n)[:: 1 - 2 * flip_b]])
        result = s.op("BatchMatMul", a, b, shape=[*batch, m, n], transpose_a=bool(flip_a), transpose_b=bool(flip_b))

        def peers(*arrays, flips=(flip_a, flip_b)):
            a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip(arrays, flips))
            left, right = map(torch.from_numpy, (a, b))
            one_dnn = [lambda: torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")]
            return [lambda: np.matmul(a, b), lambda: left @ right, *one_dnn * (a.ndim == 2)]

        yield f"{batch or ''} {m}x{k}x{n} {'NT'[flip_a]}{'NT'[flip_b]}".strip(), s, [result], peers


def convolutions(np, torch):
    for batch, side, inputs, outputs, stride in CONVOLUTIONS:
        x, w = (batch, inputs, side, side), (outputs, inputs, 3, 3)
        y, options = (batch, outputs, side // stride, side // stride), {"stride": stride, "padding": 1}
        for name, shapes, peer in (
            ("Conv2D", (x, w, y), lambda a, b, o=options: torch.conv2d(a, b, **o)),
            ("Conv2DBackpropInput", (y, w, x), lambda a, b, x=x, o=options: torch.nn.grad.conv2d_input(x, b, a, **o)),
            ("Conv2DBackpropFilter", (y, x, w), lambda a, b, w=w, o=options: torch.nn.grad.conv2d_weight(b, w, a, **o)),
        ):
            s = Sketch()
            result = s.op(name, *map(s.input, shapes[:2]), shape=shapes[2], stride=stride, pad_list=[1] * 4)
            yield f"{name} {x} to {outputs}", s, [result], lambda *z, f=peer: [lambda: f(*map(torch.from_numpy, z))]


def thin(np, torch):
    """Few rows by large weights, as in a decoder."""
    for rows, (depth, columns), flip in itertools.product((1, 2, 4, 8, 16), ((1024, 4096), (4096, 4096)), (1, 0)):
        s = Sketch()
        a, b = s.input([rows, depth]), s.input([depth, columns][:: 1 - 2 * flip])
        result = s.op("MatMul", a, b, shape=[rows, columns], transpose_b=bool(flip))

        def peers(a, b, flip=flip):
            b = b.T if flip else b
            return [lambda: np.matmul(a, b), lambda: torch.from_numpy(a) @ torch.from_numpy(b)]

        yield f"{rows}x{depth}x{columns} N{'NT'[flip]}", s, [result], peers


def attention(np, torch):
    for length, gradients, is_causal in itertools.product((128, 1021, 4093), (False, "of_loss"), (False, True)):
        s, results = described_attention([1, 8, length, 64], mask="positions" * is_causal, gradients=gradients)

        def peer(*arrays, gradients=gradients, is_causal=is_causal):
            operands = [torch.from_numpy(x).requires_grad_(bool(gradients)) for x in arrays]
            result = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=is_causal)
            if gradients:
                torch.autograd.grad(result, operands, result.detach().tanh())
            return result.detach()

        label = f"length {length}{', causal' * is_causal}{', with gradients' * bool(gradients)}"
        yield label, s, results, lambda *arrays, peer=peer: [lambda: peer(*arrays)]


def seconds(call):
    time.sleep(0.03)  # for the last side's threads to stop spinning
    times, started = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - started < 0.04:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    return min(times)


def measure(np, sketch, results, peers):
    arrays = [np.random.default_rng(0).standard_normal(x["shape"], np.float32) for x in sketch.inputs]
    with tempfile.TemporaryDirectory() as folder:
        kbuild.build(sketch.text(*results), folder, no_cache=True)
        kernel = kbuild.load(f"{folder}/Fused_test.so")
        workspace = json.loads(Path(folder, "Fused_test.json").read_bytes())["workspaceBytes"]
    calls = [lambda: kernel(*arrays)[0], *peers(*arrays)]
    expected = np.asarray(calls[1]())
    np.testing.assert_allclose(calls[0](), expected, atol=1e-4 * np.abs(expected).max())
    turns = [list(map(seconds, calls)) for _ in range(TURNS)]
    best = min(range(1, len(calls)), key=lambda side: statistics.median(turn[side] for turn in turns))
    return statistics.median(turn[0] for turn in turns), [turn[best] / turn[0] for turn in turns], workspace


def main():
    kinds = {kind.__name__: kind for kind in (products, convolutions, thin, attention)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(kinds), metavar="KIND", help=", ".join(kinds))
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[: arguments.cores])
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "22"  # or its idle threads would spin through the next side's turn
    for option in (-1, -3):  # glibc keeps freed results, so that no side pays for fresh pages
        ctypes.CDLL(None).mallopt(option, 32 << 20 if option == -3 else 1 << 30)
    import numpy as np  # only now, so that the libraries see the cores
    import torch

    torch.set_num_threads(len(cores))
    for kind in arguments.kinds:
        medians = []
        for label, *case in kinds[kind](np, torch):
            ours, ratios, workspace = measure(np, *case)
            medians.append(statistics.median(ratios))
            spread = f"{medians[-1]:.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"{label:50} {ours * 1e3:8.2f} ms  {spread}  workspace {workspace}", flush=True)
        print(
            f"{len(medians)} {kind}: geometric mean {statistics.geometric_mean(medians):.2f}, least {min(medians):.2f}"
        )


if __name__ == "__main__":
    main()
