"""Does at build time all that depends only on a model's weights."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from kbuild.description import parse
from kbuild.description.dtypes import DTYPES, FLOAT32
from kbuild.description.sizes import is_known
from kbuild.model.describing import Spelling, describe
from kbuild.model.mindir import TensorType
from kbuild.model.values import Constant, Op, Result, Tensor
from kbuild.reference.arrays import Array
from kbuild.reference.evaluation import evaluate, status_of

_FREE_BYTES = 1 << 16  # that a folded result may have beyond its operands'


def array_of(x: Constant) -> Array:
    return np.frombuffer(x.raw, x.type.dtype.name).reshape(x.type.shape)


def constant(array: Array, name: str = "") -> Constant:
    return Constant(TensorType(array.shape, DTYPES[array.dtype.name], name), array.tobytes(), ())


def made_up(like: Op, name: str, operands: Sequence[Any], kind: TensorType | Result, **attributes: Any) -> Op:
    """An op that stands at the other's place in the model. It may take over an existing result."""
    op = Op(name, {}, [], like.message, like.identity)
    op.result = result = kind if isinstance(kind, Result) else Result(kind._replace(parameter=""), op)
    op.spelling, result.op = Spelling(name, attributes, list(operands), [result], []), op
    return op


def folded(ops: Sequence[Op], outputs: Collection[Tensor]) -> Iterator[Op]:
    """The ops that are left once each one on constants alone has been evaluated."""
    known: dict[Any, Constant] = {}
    for op in ops:
        operands = [known.get(x, x) if isinstance(x, Tensor) else x for x in op.spelling.operands]
        op.spelling = spelling = op.spelling._replace(operands=operands)
        values = None if any(x in outputs for x in spelling.results) else _evaluated(op)
        if values is None:
            yield op
        else:
            name = next((x.type.parameter for x in spelling.reads()), "")
            known |= {x: constant(value.reshape(x.type.shape), name) for x, value in zip(spelling.results, values)}


def _evaluated(op: Op) -> list[Array] | None:
    spelling: Spelling = op.spelling
    if spelling.writes or not all(isinstance(x, Constant) for x in spelling.reads()):
        return None
    numbers = (x["value"] for x in spelling.operands if isinstance(x, dict))
    given = [n for value in numbers for n in (value if isinstance(value, list) else [value])]
    if not is_known(*given, *(extent for x in spelling.results for extent in x.type.shape)):
        return None
    if sum(x.type.nbytes for x in spelling.results) > 2 * sum(x.type.nbytes for x in spelling.reads()) + _FREE_BYTES:
        return None
    document, inputs, _ = describe([op], spelling.results)
    graph, arrays = parse(json.dumps(document).encode()).graph, [array_of(x) for x in inputs if isinstance(x, Constant)]
    if not graph or status_of(graph, arrays):  # an index is out of range, which each call will then say
        return None
    return [x for x in evaluate(graph, arrays).outputs if x is not None]


def without_batch_norms(ops: Sequence[Op], outputs: Collection[Tensor]) -> Iterator[Op]:
    """A BatchNorm that is not training scales the weights of the convolution before it, and leaves only a bias."""
    uses = Counter([*outputs, *(x for op in ops for x in op.spelling.reads())])
    for op in ops:
        x, *statistics = op.spelling.operands or [None]
        is_fixed = op.name == "BatchNorm" and not op.writes and all(isinstance(one, Constant) for one in statistics)
        if not is_fixed or any(uses[result] for result in op.spelling.results[1:]):
            yield op
            continue
        gamma, beta, mean, variance = (array_of(one).astype(np.float64) for one in statistics)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + op.spelling.attributes["epsilon"])
        has_bias = _is_only_read_here(x, "BiasAdd", uses)
        convolved = x.op.spelling.operands[0] if has_bias else x
        if not _is_only_read_here(convolved, "Conv2D", uses) or not np.isfinite(scale).all():
            yield op
            continue
        _scale_operand(convolved.op, scale.reshape(-1, 1, 1, 1))
        if has_bias:
            _scale_operand(x.op, scale)
        bias = constant((beta - mean * scale).astype(np.float32).reshape(-1, 1, 1), statistics[1].type.parameter)
        yield made_up(op, "Add", [x, bias], op.spelling.results[0])


def _is_only_read_here(x: Any, maker: str, uses: Counter[Any]) -> bool:
    """Whether that op makes it, with a constant of float32 as its second operand."""
    if not isinstance(x, Result) or x.op.name != maker or uses[x] != 1:
        return False
    weights = x.op.spelling.operands[1]
    is_channels_first = x.op.spelling.attributes.get("format", "NCHW") in ("NCHW", 0)
    return isinstance(weights, Constant) and weights.type.dtype == FLOAT32 and is_channels_first


def _scale_operand(op: Op, scale: Array) -> None:
    weights = op.spelling.operands[1]
    op.spelling.operands[1] = constant((array_of(weights) * scale).astype(np.float32), weights.type.parameter)
