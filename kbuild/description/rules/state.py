"""Ops that write into an input, or that would draw from a generator."""

from kbuild.description.errors import UnsupportedOpError
from kbuild.description.graph import Tensor
from kbuild.description.rules.call import Call, rule


def assign(call: Call, position: int, value: Tensor) -> Tensor:
    """Leaves `value` in the operand at `position`, and returns it in that operand's shape and type."""
    b, target = call.b, call.tensor(position)
    is_as_large = value.size == target.size or b.can_match(value.shape, target.shape)
    value = b.reshape(value, target.shape) if is_as_large else b.broadcast(value, target.shape)
    value = b.cast(value, target.dtype)
    call.translation.write(call.op.inputs[position].name, value)
    return value


def stands_for_operand(call: Call, output: int, position: int) -> None:
    """An output that is only another name for a written operand."""
    for result in call.op.outputs[output : output + 1]:  # a wrong count of outputs is reported later
        call.translation.unwritten.add(result.name)
        call.translation.share_storage(result.name, call.op.inputs[position].name)


def _second_operand(call: Call) -> Tensor:
    value = call.tensor(1)
    is_flag = call.op.inputs[1].name in call.translation.sticky_flags
    if not is_flag and call.op.inputs[1].name not in call.translation.atomic_sums:
        return value
    call.translation.accumulate_into(call.op.inputs[0].name)
    target = call.tensor(0)
    if is_flag:
        return call.b.select(value, call.b.cast(value, target.dtype), target)
    return call.b.apply("Add", target, call.b.reshape(value, target.shape))


@rule("Assign", "AssignAdd", "AssignSub")
def _assign(call: Call) -> Tensor:
    update = call.op.name.removeprefix("Assign")
    value = assign(call, 0, call.b.apply(update, *call.tensors(2)) if update else _second_operand(call))
    stands_for_operand(call, 0, 0)
    call.translation.assign_results.add(call.op.outputs[0].name)
    return value


@rule("InplaceAssign", reads="fake_output")
def _assign_and_pass_on(call: Call) -> Tensor:
    assign(call, 0, _second_operand(call))
    if call.flag("fake_output"):
        call.translation.unwritten.add(call.op.outputs[0].name)
    return call.tensor(2)


@rule(
    "StandardNormal",
    "Dropout",
    "UniformReal",
    "CudnnUniformReal",
    ignores="seed seed2 Seed0 Seed1 shape keep_prob side_effect_hidden",
)
def _random(call: Call) -> Tensor:
    raise UnsupportedOpError("draws random numbers, and a kernel cannot reach MindSpore's generator")
