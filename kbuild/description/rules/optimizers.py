"""One step of an optimizer."""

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
