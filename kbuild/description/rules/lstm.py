"""One layer of an LSTM in one direction, and its gradient, with the time steps written out.

The weights are one vector: the input's matrix, the hidden state's, and any bias. Each has the gates in the order
input, forget, cell, output.
"""

import functools
import itertools
from typing import NamedTuple

from kbuild.description.dtypes import FLOAT32
from kbuild.description.errors import InvalidOpError, UnsupportedOpError
from kbuild.description.graph import Tensor
from kbuild.description.rules.activations import sigmoid
from kbuild.description.rules.call import Call, rule
from kbuild.description.rules.formula import Term
from kbuild.description.sizes import UnknownSizeError, is_known

_MOST_STEPS = 256
_lstm = functools.partial(
    rule,
    reads="has_bias",
    ignores="input_size hidden_size is_training dropout",  # dropout is only between layers
    fixed={"num_layers": 1, "bidirectional": False, "proj_size": 0},
)


class _Step(NamedTuple):
    gates: tuple[Term, ...]
    cell: Term
    hidden: Term


class _Run(NamedTuple):
    inputs: Tensor  # of all the steps, as rows
    from_input: Tensor
    from_hidden: Tensor
    steps: list[_Step]  # the first has only the state before any step


def _run(call: Call) -> _Run:
    """A gradient in the same description takes the forward op's."""
    b, operands = call.b, tuple(call.tensor(position) for position in range(4))
    if not is_known(*(extent for x in operands for extent in (*x.shape[:1], *x.shape[2:]))):
        raise UnknownSizeError
    if operands in call.translation.lstm_runs:
        return _Run._make(call.translation.lstm_runs[operands])
    x, hidden, cell, weights = operands
    if len(x.shape) != 3 or call.translation.process != "cpu" or any(one.dtype != FLOAT32 for one in operands):
        raise UnsupportedOpError("is defined only on the CPU, for float32 sequences")
    (length, batch, features), width = x.shape, hidden.shape[-1]
    if not 0 < length <= _MOST_STEPS:
        raise UnsupportedOpError(f"is defined only for 1 to {_MOST_STEPS} time steps")
    shapes = [(4 * width, features), (4 * width, width), *[(1, 4 * width)] * call.flag("has_bias")]
    bounds = list(itertools.accumulate((rows * columns for rows, columns in shapes), initial=0))
    if bounds[-1] != weights.size:
        raise InvalidOpError(f"needs {bounds[-1]} weights, not {weights.size}")
    flat, rows = b.reshape(weights, (weights.size,)), b.reshape(x, (length * batch, features))
    from_input, from_hidden, *bias = (
        b.reshape(b.take(flat, 0, range(*pair)), shape) for pair, shape in zip(itertools.pairwise(bounds), shapes)
    )
    projected = functools.reduce(functools.partial(b.apply, "Add"), bias, b.matmul(rows, b.swap_last_axes(from_input)))
    projected = b.reshape(projected, (length, batch, 4 * width))
    steps = [_Step((), *(Term(b, b.reshape(state, (batch, width))) for state in (cell, hidden)))]
    for time in range(length):
        recurrent = b.matmul(steps[-1].hidden.tensor, b.swap_last_axes(from_hidden))
        sums = b.apply("Add", recurrent, b.reshape(b.take(projected, 0, range(time, time + 1)), recurrent.shape))
        i, f, g, o = (Term(b, b.take(sums, 1, range(n * width, (n + 1) * width))) for n in range(4))
        i, f, g, o = sigmoid(i), sigmoid(f), g.apply("Tanh"), sigmoid(o)
        later = f * steps[-1].cell + i * g
        steps.append(_Step((i, f, g, o), later, o * later.apply("Tanh")))
    run = call.translation.lstm_runs[operands] = _Run(rows, from_input, from_hidden, steps)
    return run


@_lstm("LSTM")
def _forward(call: Call) -> list[Tensor]:
    """The last two results are MindSpore's workspace, which only its own gradient op reads."""
    b, steps = call.b, _run(call).steps
    outputs = b.reshape(b.concat([step.hidden.tensor for step in steps[1:]], 0), call.shape)
    unread = [b.full(output.shape, 0, FLOAT32) for output in call.op.outputs[3:]]
    return [outputs, steps[-1].hidden.tensor, steps[-1].cell.tensor, *unread]


@_lstm("LSTMGrad")
def _gradient(call: Call) -> list[Tensor]:
    """After the forward op's operands come the gradients of its first three results."""
    b, (x, *_, weights, dy, last_dh, last_dc), run = call.b, call.tensors(7), _run(call)
    shape, slopes = run.steps[0].cell.tensor.shape, list[Tensor]()
    dh, dc = (Term(b, b.reshape(slope, shape)) for slope in (last_dh, last_dc))
    for time in reversed(range(x.shape[0])):
        (i, f, g, o), cell, _ = run.steps[time + 1]
        dh, squashed = dh + Term(b, b.reshape(b.take(dy, 0, range(time, time + 1)), shape)), cell.apply("Tanh")
        dc = dc + dh * o * (1 - squashed * squashed)
        before = run.steps[time].cell
        parts = dc * g * (i * (1 - i)), dc * before * (f * (1 - f)), dc * i * (1 - g * g), dh * squashed * (o * (1 - o))
        slopes.append(b.concat([part.tensor for part in parts], 1))
        dh, dc = Term(b, b.matmul(slopes[-1], run.from_hidden)), dc * f
    all_slopes, earlier = b.concat(slopes[::-1], 0), b.concat([step.hidden.tensor for step in run.steps[:-1]], 0)
    of_weights = [b.matmul(b.swap_last_axes(all_slopes), rows) for rows in (run.inputs, earlier)]
    of_weights += [b.reduce("ReduceSum", all_slopes, [0])] * call.flag("has_bias")
    dw = b.reshape(b.concat([b.reshape(part, (part.size,)) for part in of_weights], 0), weights.shape)
    return [b.reshape(b.matmul(all_slopes, run.from_input), x.shape), dh.tensor, dc.tensor, dw]
