"""Makes some extents of a static description unknown, and tries the kernel at other sizes."""

import copy
import json
import random

from kbuild.compiler.passes.pins import Pins
from kbuild.compiler.pipeline import emit
from kbuild.description import parse
from kbuild.runtime.loader import Kernel
from kbuild.verify import check, sample_inputs
from kbuild.verify.shapes import graph_at
from tests.support.native import HOST

OTHER_SIZES = (0, 1, 1, 2, 3, 7, 16, 17, 40, 64, 67, 130, 300)
_MOST_ELEMENTS = 300_000


def with_unknown(description, extents):
    """Every extent of these values becomes unknown, with the symbol `s<value>`."""
    document = copy.deepcopy(description.document)
    for owner in (document, *document["op_desc"]):
        for tensor in (tensor for group in (*(owner["input_desc"] or ()), owner["output_desc"]) for tensor in group):
            if "value" not in tensor and set(tensor["shape"]) & set(extents):
                tensor["symbolic_shape"] = [f"s{n}" if n in extents else str(n) for n in tensor["shape"]]
                tensor["shape"] = [-1 if n in extents else n for n in tensor["shape"]]
    return parse(json.dumps(document).encode())


def with_most_unknown(description, chance, share=0.8):
    """The description with as many unknown extents as its ops take, and their values."""
    hidden, found = [], description
    extents = sorted({n for x in description.graph.inputs for n in x.shape if n > 1})
    for extent in chance.sample(extents, len(extents)):
        if chance.random() < share and (tried := with_unknown(description, [*hidden, extent])).graph:
            hidden, found = [*hidden, extent], tried
    return found, hidden


def verified_calls(static, seed, cpu=HOST, schedule=None, tries=4):
    """Asserts that no call is wrong, at the description's own sizes and at others."""
    chance = random.Random(seed)
    description, hidden = with_most_unknown(static, chance)
    if not hidden:
        return 0
    others = [{f"s{n}": chance.choice((n, *OTHER_SIZES)) for n in hidden} for _ in range(tries)]
    library = emit(description, cpu, Pins(schedule or "")).compiled()[".so"]
    with Kernel(library, description.name, dynamic=True) as kernel:
        verdicts = [
            (sizes, check(kernel, graph, sample_inputs(graph), threads=chance.choice((1, 3))))
            for sizes, graph in [({}, static.graph), *((sizes, graph_at(description, sizes)) for sizes in others)]
            if graph and not (sizes and any(op.output.size > _MOST_ELEMENTS for op in graph.ops))
        ]
    assert not [(seed, sizes, verdict.reason) for sizes, verdict in verdicts if verdict.status == "wrong"]
    return sum(verdict.status == "verified" for _, verdict in verdicts)
