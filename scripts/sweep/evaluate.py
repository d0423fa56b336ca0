"""Runs in MindSpore's Python, under `kbuild run`: evaluates the packs of cases in a file, and appends what it finds.

In the first pass, each case is compared with its unfused result. In the second, with no kernel built, MindSpore splits
what it fused and runs that on its own ops, which shows whether a difference comes from how it rewrote the graph.
"""

import importlib.util
import itertools
import os
import pickle
import signal
import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from values import INPUT_SETS, SHAPES, disagreement, inputs

_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
_CELL = """
class Call{n}(nn.Cell):
    def __init__(self):
        super().__init__()
        {setup}

    def call(self, x, y, z, m, i):
        {body}

    def weighted(self, x, y, z, m, i):
        result = self.call(x, y, z, m, i)
        if ops.is_sequence_value_unknown(result.shape):
            return result * ops.stop_gradient(result)
        return result * ramp(result.shape, result.dtype)

    def construct(self, x, y, z, m, i):
        return {result}(x, y, z, m, i)
"""
_PACK = """
class Pack(nn.Cell):
    def __init__(self, calls):
        super().__init__()
        {names} = calls

    @ms.jit
    def construct(self, x, y, z, m, i):
        return ({results})
"""
_numbers = itertools.count()


@ops.constexpr
def ramp(shape, dtype):
    return ms.Tensor(np.linspace(0.5, 1.5, int(np.prod(shape))).reshape(shape), dtype)


def tensors(case, kind):
    *swept, mask, indices = map(ms.Tensor, inputs(case.dtype, case.shapes, kind))
    if case.dtype == "bfloat16":
        swept = [tensor.astype(ms.bfloat16) for tensor in swept]
    return *swept, mask, indices


def of_unknown_length(tensor):
    return ms.Tensor(shape=[None, *tensor.shape[1:]], dtype=tensor.dtype) if tensor.shape else tensor


def load(cases):
    """New cells, with the same parameters each time. Graph mode reads a function's source, so that is a file."""
    source = ""
    for n, case in enumerate(cases):
        setup, _, body = case.code.rpartition(" => ")
        *statements, last = body.split("; ")
        result = "ms.grad(self.weighted, (0, 1))" if case.gradient else "self.call"
        body = "\n        ".join([*statements, f"return {last}"])
        source += _CELL.format(n=n, setup=setup, body=body, result=result)
    names = [f"self.call{n}" for n in range(len(cases))]
    source += _PACK.format(names=", ".join(names) + ",", results="".join(f"{name}(x, y, z, m, i), " for name in names))
    name = f"calls_{os.getpid()}_{next(_numbers)}"
    with open(f"{name}.py", "w") as file:
        file.write(source)
    spec = importlib.util.spec_from_file_location(name, os.path.abspath(f"{name}.py"))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)

    def parameter():
        return ms.Parameter(np.zeros(SHAPES[cases[0].shapes][0], cases[0].dtype), f"parameter{next(_numbers)}")

    vars(module).update(ms=ms, nn=nn, ops=ops, ramp=ramp, parameter=parameter)
    spec.loader.exec_module(module)
    cells = [getattr(module, f"Call{n}")() for n in range(len(cases))]
    for cell in cells:
        random = np.random.default_rng(0)
        for weight in (cell.p,) if hasattr(cell, "step") else cell.trainable_params():
            weight.set_data(ms.Tensor(random.uniform(-2, 2, weight.shape), weight.dtype))
    return cells, module.Pack


def arrays(result, cell):
    listed = [*(result if isinstance(result, (tuple, list)) else [result]), *cell.get_parameters()]
    return [(one.astype(ms.float32) if one.dtype == ms.bfloat16 else one).asnumpy().copy() for one in listed]


def eagerly(case):
    """The results for as many input sets as MindSpore can evaluate."""
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    os.environ[_FLAGS] = "--opt_level=0"  # an optimizer's update is a graph even in eager mode
    results = {}
    try:
        (cell,), _ = load([case])
        for kind in INPUT_SETS:
            results[kind] = arrays(cell(*tensors(case, kind)), cell)
    except Exception:
        pass
    return results


def as_graph(cases, flags, kinds):
    """For each case, its results by input set."""
    os.environ[_FLAGS] = flags
    signal.setitimer(
        signal.ITIMER_VIRTUAL, 8 + len(cases)
    )  # ends this process: MindSpore's optimiser can loop for ever
    cells, pack = load(cases)
    graph, results = pack(cells), [{} for _ in cases]
    if "dynamic_shape" in flags:
        graph.set_inputs(*map(of_unknown_length, tensors(cases[0], kinds[0])))
    notes = sys.modules["_kbuild.kbuild_link"]._noted
    notes.clear()
    for kind in kinds:
        for found, result, cell in zip(results, graph(*tensors(cases[0], kind)), cells):
            found[kind] = arrays(result, cell)
    if len(cases) > 1 and any(note.startswith("no plan") for note in notes):
        raise RuntimeError("one case has cost the others their plan")  # so they are tried apart
    return results


def difference(case, found, expected):
    told = ((kind, disagreement(found[kind], expected[kind], case.dtype)) for kind in expected)
    return next((f"{kind} inputs: {text}" for kind, text in told if text), "")


def compare(cases, expected, flags):
    """Yields each case with its status, a detail, and, if it differs, the cases of its graph and its results."""
    kinds = list(expected[cases[0]])
    try:
        results = as_graph(cases, flags, kinds)
    except Exception as error:
        if len(cases) > 1:
            yield from compare(cases[::2], expected, flags)
            yield from compare(cases[1::2], expected, flags)
        else:
            status = "raises" if unfused_graph(cases[0], flags, kinds) else "unsupported"
            yield cases[0], status, " ".join(str(error).split())[:300], None
        return
    for case, found in zip(cases, results):
        if difference(case, found, expected[case]):
            expected[case] = unfused_graph(case, flags, kinds) or expected[case]
        text = difference(case, found, expected[case])
        if text and len(cases) > 1 and (alone := next(compare([case], expected, flags)))[1] != "agrees":
            yield alone
        else:
            yield case, "differs" if text else "agrees", text, pickle.dumps((cases, found)) if text else None


def unfused_graph(case, flags, kinds):
    """An eager call is far quicker, but a graph has the last word: the two modes differ in places."""
    try:
        return as_graph([case], f"--opt_level=0 {flags}", kinds)[0]
    except Exception:
        return None


def first_pass(cases, flag_sets):
    expected = {case: eagerly(case) for case in cases}
    for name, flags in flag_sets.items():
        yield from ((name, case, "unsupported", "", None) for case in cases if not expected[case])
        for count in (1, 2):
            if alike := [case for case in cases if len(expected[case]) == count]:
                yield from ((name, *finding) for finding in compare(alike, expected, flags))


def second_pass(name, flags, case, fused):
    try:
        cases, found = pickle.loads(fused)
        text = difference(case, found, as_graph(cases, flags, list(found))[cases.index(case)])
    except Exception as error:
        text = "it cannot be split: " + " ".join(str(error).split())[:100]
    yield name, case, "differs" if text else "rewritten", text, None


def main(work, start, findings):
    np.seterr(all="ignore")
    ms.runtime.launch_blocking()  # an eager call's error is raised by that call
    with open(work, "rb") as file:
        packs = pickle.load(file)
    for function, *arguments in packs[int(start) :]:
        found = list(globals()[function](*arguments))
        with open(findings, "ab") as file:
            pickle.dump(found, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
