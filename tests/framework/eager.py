"""Habits of eager scripts. Each is trained for a few steps. Prints, as JSON, all that the program could see."""

import copy
import json
import multiprocessing
import pickle
import random
import sys
import threading
import traceback

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

STEPS, SCALE = 5, 1.0


def draw(*shape):
    return ms.Tensor(np.random.standard_normal(shape).astype(np.float32))


class Habit(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Dense(4, 4), nn.Dense(4, 4)
        self.log, self.step = [], 0

    def before(self, step):
        """What the script does between two steps."""
        self.step = step

    def middle(self, x):
        return ops.sin(x)

    def construct(self, x):
        return self.second(self.middle(self.first(x))).square().mean()

    def run(self, x, optimizer):
        loss, gradients = ms.value_and_grad(self, None, optimizer.parameters)(x)
        optimizer(gradients)
        return loss, gradients


# These must run compiled by their last step.
class NumbersThatChange(Habit):
    def before(self, step):
        global SCALE
        SCALE, self.options = step + 1.0, {"shift": 1 / (step + 1)}

    def middle(self, x):
        self.step += 1
        return (x * SCALE - self.options["shift"]) / np.sqrt(self.step) + random.random() * self.step


class TensorsThatChange(Habit):
    def before(self, step):
        self.gain = ms.Tensor(step + 1.0)

    def middle(self, x):
        self.log.append(1)
        return x * self.gain + ms.Tensor(np.random.rand(4).astype(np.float32))


class StacksOfTwoLengths(Habit):
    def middle(self, x):
        return ops.stack([x, x * x]).sum(0) + ops.stack([x, -x, ops.sin(x)]).mean(0)


class LayersThatChange(Habit):
    def before(self, step):
        self.act = nn.ReLU() if step < 2 else nn.Sigmoid()

    def middle(self, x):
        return self.act(x)


class TrainingAndNot(Habit):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, 0.01)

    def before(self, step):
        self.set_train(step % 2 == 0)

    def middle(self, x):
        return self.norm(ops.sin(x))


class ForwardHooks(Habit):
    def before(self, step):
        if step == 2:
            self.first.register_forward_hook(lambda cell, inputs, output: output * 2)
            self.second.register_forward_pre_hook(lambda cell, inputs: self.log.append(inputs[0].shape[0]))


class KeptTensors(Habit):
    last = None

    def middle(self, x):
        y = x if self.last is None else x + self.last
        self.last = ops.stop_gradient(y * 0.5)
        self.log.append(ops.sin(y))
        return y


class WeightsThatMove(Habit):
    def before(self, step):
        self.first.weight.set_data(draw(4, 4))
        ms.load_param_into_net(self.second, {self.second.bias.name: ms.Parameter(draw(4), self.second.bias.name)})

    def run(self, x, optimizer):
        """Without kbuild, the optimizer would go on writing where the weights were."""
        return ms.value_and_grad(self, None, optimizer.parameters)(x)


class InPlace(Habit):
    def middle(self, x):
        y = x * 2
        same = y
        y += x
        y -= 0.5
        z = mint.add(same, x, alpha=2).reshape(2, -1).reshape(x.shape)
        z += mint.nn.functional.silu(x)
        return z


class Random(Habit):
    """Dropout is called too seldom for MindSpore to try more threads, with which it draws other numbers."""

    def __init__(self):
        super().__init__()
        self.drop, self.normal = nn.Dropout(p=0.5).set_train(), ops.StandardNormal(seed=1, seed2=2)

    def middle(self, x):
        x = ops.dropout(self.drop(x), 0.25) + self.normal(x.shape)
        self.log += [float(x.sum())] if self.step == 3 else []
        return x


class WithoutGradient(Habit):
    def middle(self, x):
        with ms._no_grad():
            target = self.second(x)
        return x * target + self.first.weight.T[0]


class Aux(Habit):
    def run(self, x, optimizer):
        def loss_of(x, options):
            hidden = self.first(x)
            return self.second(hidden * options["gain"]).abs().sum(), hidden, hidden.argmax(1)

        found, (slope, gradients) = ms.value_and_grad(loss_of, 0, optimizer.parameters, True)(x, {"gain": draw(4)})
        optimizer(ops.clip_by_global_norm(gradients))
        return found, slope


class OneStepCell(Habit):
    def run(self, x, optimizer):
        self.__dict__.setdefault("trainer", [nn.TrainOneStepCell(self, optimizer, sens=2.0)])
        return self.trainer[0](x)


class SecondDerivative(Habit):
    def middle(self, x):
        return ms.grad(lambda y: ops.sin(self.second(y)) * y)(x) + x


class Inference(Habit):
    def construct(self, x):
        y = self.second(ops.relu(self.first(x)))
        if y.sum() > -1000:
            y = ops.softmax(y[:, ::2] * 2, -1).contiguous()
        return {"scores": y, "best": y.argmax(-1)}

    def run(self, x, optimizer):
        found = self(x)
        found["scores"][0, 0] = 7.0
        return found["scores"], copy.deepcopy(found["best"]), str(type(found["best"]))


class ErrorsOfPythons(Habit):
    def middle(self, x):
        self.kept = x * 2
        return x.reshape(5, 5) if self.step == 3 else x

    def run(self, x, optimizer):
        try:
            return self(x).asnumpy().tolist(), self.kept
        except ValueError:
            return "x.reshape(5, 5)" in traceback.format_exc() or not tracers(), self.kept


class IndexOutOfRange(Habit):
    def construct(self, x, rows):
        ops.gather(x, rows[2:], 0)
        return self.first(x)[rows[:2]] * 2

    def run(self, x, optimizer):
        try:
            return self(x, ms.Tensor([0, -7 if self.step == 3 else -1, 99 if self.step == 2 else 0])).asnumpy().tolist()
        except RuntimeError:
            return "raises"


class ValuesReadNowAndThen(Habit):
    def middle(self, x):
        if self.step == 2:
            self.log += [x.asnumpy().tolist(), str(x.shape), x[0, 0].item(), ms.Tensor(x), np.array(x).tolist()]
        if self.step == 3:
            thread = threading.Thread(target=lambda: self.log.append((x * 2).asnumpy().tolist()))
            thread.start()
            thread.join()
        return x * x


class Fork(Habit):
    def before(self, step):
        if step == 3:
            worker = multiprocessing.get_context("fork").Process(target=lambda: ms.Tensor([1.0]).asnumpy())
            worker.start()
            worker.join()
            self.log.append(worker.exitcode)


class FrozenLater(Habit):
    def before(self, step):
        self.first.weight.requires_grad = step < 2


class CounterInAParameter(Habit):
    def __init__(self):
        super().__init__()
        self.total = ms.Parameter(ms.Tensor([0.0]), "total", requires_grad=False)

    def middle(self, x):
        before = self.total * 2
        ops.assign_add(self.total, ops.stop_gradient(x).mean().reshape(1))
        self.log += [self.total.asnumpy().tolist()] if self.step == 3 else []
        return x + self.total - before


class ValuesReadInTheGradient(Habit):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, 0.01).set_train()

    def middle(self, x):
        y = self.norm(ops.sin(x)) * 1
        self.log.append(y.asnumpy().tolist())
        z = y * 2
        y += ms.grad(lambda x: ops.sin(x) * x)(x)
        self.log += [float(y.sum()), z.tolist(), self.norm.moving_mean.asnumpy().tolist()]
        return y * 2 if x.abs().sum() > 0 else ops.cos(x)


SUM = ms.Tensor.sum


class LateUses(Habit):
    def __init__(self):
        super().__init__()
        self.buffer, self.squares = np.zeros(4, np.float32), self.first.weight.square

    def middle(self, x):
        y = x + ms.Tensor.from_numpy(self.buffer)
        self.log += [type(y) is ms.Tensor, len(vars(y)), y.nbytes, float(y.sum())]
        if self.step == 2:
            self.log += [pickle.loads(pickle.dumps(y)), copy.copy(y), ms.Parameter(y, "late"), SUM(y)]
            return y + self.squares().sum()
        self.buffer += self.step == 3
        return y


class MaximumAndLossScale(Habit):
    scaler = ms.amp.DynamicLossScaler(8.0, 2, 100)

    def construct(self, x):
        return self.scaler.scale(ops.max(self.first(x), 1)[0].mean() + sum(row.sum() for row in self.second(x)))


class GradientsThatShareMemory(Habit):
    def run(self, x, optimizer):
        first, second = ms.grad(lambda a, b: ops.sin(a + b).sum(), (0, 1))(x, x * 2)
        first[0] = 9.0
        return second


COMPILED = Habit.__subclasses__()


# These need only be right.
class WriteThroughAnArray(Habit):
    def middle(self, x):
        y = x * 2
        y.asnumpy()[0] *= 1 + (self.step == 3)
        return y + x


class ShapeFromValues(Habit):
    def middle(self, x):
        return x * ops.nonzero(ops.stop_gradient(x) > 0).shape[0] + len(x[x > 0])


class WriteThroughAView(Habit):
    def construct(self, x):
        y = self.first(x) * 1
        row = y[0]
        row += 1
        x[1] = y[0]
        return y * 2, y, y.T

    def run(self, x, optimizer):
        doubled, y, turned = self(x)
        turned[0, 1] = 5.0
        return doubled, y, x


class OwnGradient(Habit):
    class Reversal(nn.Cell):
        def construct(self, x):
            return x * 1

        def bprop(self, x, result, slope):
            return (slope * -SCALE,)

    def before(self, step):
        global SCALE
        SCALE, self.reversal = step + 1.0, self.Reversal()

    def middle(self, x):
        return self.reversal(x)


class LateBackwardHooks(Habit):
    def before(self, step):
        if step == 3:
            self.first.weight.register_hook(lambda slope: slope * 3)
        if step == 4:
            self.second.register_backward_hook(lambda cell, inputs, outputs: self.log.append(1))


class WithJit(Habit):
    @ms.jit
    def middle(self, x):
        return ms.Tensor.sum(x, 0) * x + SUM(x)


class Recomputed(Habit):
    def __init__(self):
        super().__init__()
        self.second.recompute()


class OpsOfOneClass(Habit):
    def middle(self, x):
        return ops.Primitive("Sin" if self.step < 4 else "Cos")(x)


class MixedPrecision(Habit):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU().to_float(ms.float16)

    def middle(self, x):
        return self.act((x * 8).round() / 8).astype(ms.float32) + x


def numbers_in(x):
    if isinstance(x, (tuple, list)):
        return [number for item in x for number in numbers_in(item)]
    return [str(x.dtype), *x.shape, *x.asnumpy().ravel().tolist()] if isinstance(x, ms.Tensor) else [x]


def tracers():
    import gc

    return [x for x in gc.get_objects() if type(x).__name__ == "Tracer" and "kbuild" in type(x).__module__]


if __name__ == "__main__":
    under_kbuild = tracers()
    for habit in (one for one in Habit.__subclasses__() if one.__name__ in sys.argv or len(sys.argv) == 1):
        ms.set_seed(1)
        random.seed(1)
        net, found = habit(), []
        optimizer = nn.SGD(net.trainable_params(), 0.01)
        for step in range(STEPS):
            net.step = step
            net.before(step)
            before = sum(tracer.counts["compiled"] for tracer in under_kbuild)
            found += numbers_in(net.run(draw(6, 4), optimizer))
        if under_kbuild and habit in COMPILED and under_kbuild[0].counts["compiled"] == before:
            found.append("its last step did not run compiled")
        print(json.dumps({habit.__name__: found + numbers_in([net.log, list(net.get_parameters())])}), flush=True)
