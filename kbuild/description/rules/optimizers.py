"""One step of an optimizer."""

from kbuild.description.dtypes import FLOAT32
from kbuild.description.errors import UnsupportedOpError
from kbuild.description.rules.call import Call
from kbuild.description.rules.formula import Term, formula
from kbuild.description.rules.state import assign, stands_for_operand


def _stored(call: Call, output: int, position: int, value: Term) -> Term:
    """Leaves `value` in the operand at `position`, for which the output then stands."""
    stands_for_operand(call, output, position)
    return Term(call.b, assign(call, position, value.tensor))


def _stored_in_order(call: Call, first: int, *values: Term) -> tuple[Term, ...]:
    return tuple(_stored(call, output, first + output, value) for output, value in enumerate(values))


def _moments(m: Term, v: Term, gradient: Term, beta1: Term, beta2: Term) -> tuple[Term, Term]:
    return m + (gradient - m) * (1 - beta1), v + (gradient * gradient - v) * (1 - beta2)


@formula("Adam", reads="use_nesterov", ignores="use_locking")
def _adam(
    call: Call, weight: Term, m: Term, v: Term, beta1_power: Term, beta2_power: Term, rate: Term, beta1: Term,
    beta2: Term, epsilon: Term, gradient: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = _moments(m, v, gradient, beta1, beta2)
    direction = m * beta1 + (1 - beta1) * gradient if call.flag("use_nesterov") else m
    rate = rate * (1 - beta2_power).apply("Sqrt") / (1 - beta1_power)
    return _stored_in_order(call, 0, weight - rate * direction / (v.apply("Sqrt") + epsilon), m, v)


@formula("AdamWeightDecay", parameters=1, ignores="use_locking")
def _adam_with_decay(
    call: Call, weight: Term, m: Term, v: Term, rate: Term, beta1: Term, beta2: Term, epsilon: Term, decay: Term,
    gradient: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = _moments(m, v, gradient, beta1, beta2)
    return _stored_in_order(call, 0, weight - rate * (m / (v.apply("Sqrt") + epsilon) + decay * weight), m, v)


@formula("AdamApplyOneWithDecay", "AdamApplyOneWithDecayAssign")
def _adam_with_given_complements(
    call: Call, gradient: Term, v: Term, m: Term, weight: Term, rate: Term, beta1: Term, rest1: Term, beta2: Term,
    rest2: Term, decay: Term, epsilon: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = beta1 * m + rest1 * gradient, beta2 * v + rest2 * (gradient * gradient)
    results = v, m, weight - rate * (m / (v.apply("Sqrt") + epsilon) + decay * weight)
    return _stored_in_order(call, 1, *results) if call.op.name.endswith("Assign") else results


@formula("LambApplyOptimizerAssign")
def _lamb_direction(
    call: Call, gradient: Term, v: Term, m: Term, weight: Term, beta1: Term, rest1: Term, beta2: Term, rest2: Term,
    epsilon: Term, steps: Term, decays: Term, decay: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = beta1 * m + rest1 * gradient, beta2 * v + rest2 * (gradient * gradient)
    spread = (v / (1 - beta2.apply("Pow", steps))).apply("Sqrt") + epsilon
    direction = m / (1 - beta1.apply("Pow", steps)) / spread + weight * decay * decays
    return direction, _stored(call, 1, 1, v), _stored(call, 2, 2, m)


@formula("LambApplyWeightAssign")
def _lamb_step(call: Call, weight_norm: Term, norm: Term, rate: Term, direction: Term, weight: Term) -> Term:
    trust = (weight_norm > 0).apply("And", norm > 0).choose(weight_norm / norm, 1)
    return _stored(call, 0, 4, weight - direction * rate * trust)


def _on_cpu(call: Call, count: int, positions: tuple[int, ...], *values: Term) -> tuple[Term, ...]:
    """Stores the values as MindSpore's CPU op would. That op declares only the first of the results."""
    if call.translation.process != "cpu" or any(call.tensor(n).dtype != FLOAT32 for n in range(count)):
        raise UnsupportedOpError("is defined only on the CPU, for float32")
    stored = [_stored(call, output, *pair) for output, pair in enumerate(zip(positions, values))]
    return tuple(stored[: len(call.op.outputs)])


@formula("ApplyMomentum", ignores="use_locking use_nesterov gradient_scale")
def _momentum(call: Call, weight: Term, velocity: Term, rate: Term, gradient: Term, momentum: Term) -> tuple[Term, ...]:
    """The CPU's op heeds neither `use_nesterov` nor `gradient_scale`."""
    velocity = velocity * momentum + gradient
    return _on_cpu(call, 5, (0, 1), weight - velocity * rate, velocity)


@formula("SGD", reads="dampening weight_decay nesterov")
def _sgd(
    call: Call, weight: Term, gradient: Term, rate: Term, velocity: Term, momentum: Term, is_first: Term
) -> tuple[Term, ...]:
    if (decay := call.number("weight_decay", default=0)) > 0:
        gradient = gradient + weight * decay
    moves, damped = momentum > 0, gradient * (1 - call.number("dampening", default=0))
    velocity = moves.choose((is_first > 0).choose(gradient, velocity * momentum + damped), velocity)
    direction = moves.choose(gradient + velocity * momentum if call.flag("nesterov") else velocity, gradient)
    is_first = moves.apply("And", is_first > 0).choose(0, is_first)
    return _on_cpu(call, 6, (0, 3, 5), weight - rate * direction, velocity, is_first)


@formula("ApplyFtrl", ignores="use_locking")
def _ftrl(
    call: Call, weight: Term, squares: Term, linear: Term, gradient: Term, rate: Term, l1: Term, l2: Term, power: Term
) -> tuple[Term, ...]:
    if power.tensor.value != (-0.5,):
        raise UnsupportedOpError("is defined only where its 'lr_power' is the constant -0.5")
    more_squares = squares + gradient * gradient
    root = more_squares.apply("Sqrt")
    linear = linear + (gradient - (root - squares.apply("Sqrt")) / rate * weight)
    # The CPU's op does not give `l1` the sign of `linear`.
    weight = (linear.apply("Abs") > l1).choose((l1 - linear) / (root / rate + 2 * l2), 0)
    return _on_cpu(call, 7, (0, 1, 2), weight, more_squares, linear)


@formula("ApplyAdagrad", "ApplyAdagradV2", reads="update_slots epsilon")
def _adagrad(call: Call, weight: Term, squares: Term, rate: Term, gradient: Term) -> tuple[Term, ...]:
    is_second = call.op.name.endswith("V2")  # the first heeds no `update_slots`
    if not is_second or call.integer("update_slots", default=True):
        squares = squares + gradient * gradient
    spread = squares.apply("Sqrt") + call.number("epsilon") if is_second else (squares + 1e-8).apply("Sqrt")
    return _on_cpu(call, 4, (0, 1), weight - rate * gradient / spread, squares)


@formula("ApplyAdadelta")
def _adadelta(
    call: Call, weight: Term, squares: Term, moves: Term, rate: Term, decay: Term, epsilon: Term, gradient: Term
) -> tuple[Term, ...]:
    squares = decay * squares + (1 - decay) * gradient * gradient
    move = (moves + epsilon).apply("Sqrt") * gradient / (squares + epsilon).apply("Sqrt")
    return _on_cpu(call, 7, (0, 1, 2), weight - rate * move, squares, decay * moves + (1 - decay) * move * move)


@formula("ApplyAdamWithAmsgradV2", ignores="use_locking", signature=". . . . . . . . . . .")
def _amsgrad(
    call: Call, weight: Term, m: Term, v: Term, greatest: Term, beta1_power: Term, beta2_power: Term, rate: Term,
    beta1: Term, beta2: Term, epsilon: Term, gradient: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = _moments(m, v, gradient, beta1, beta2)
    greatest, rate = (greatest < v).choose(v, greatest), rate * (1 - beta2_power).apply("Sqrt") / (1 - beta1_power)
    return _on_cpu(call, 11, (0, 1, 2, 3), weight - rate * m / (greatest.apply("Sqrt") + epsilon), m, v, greatest)


@formula("ApplyAdaMax")
def _adamax(
    call: Call, weight: Term, m: Term, v: Term, beta1_power: Term, rate: Term, beta1: Term, beta2: Term, epsilon: Term,
    gradient: Term,
) -> tuple[Term, ...]:  # fmt: skip
    m, v = beta1 * m + (1 - beta1) * gradient, gradient.apply("Abs").apply("Maximum", beta2 * v)
    return _on_cpu(call, 9, (0, 1, 2), weight - rate / (1 - beta1_power) * (m / (v + epsilon)), m, v)
