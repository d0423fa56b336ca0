"""Seeded descriptions in the shape of models: layers, their backward pass, and updates of their weights in place."""

import math
import random

from tests.support.describe import Sketch

WIDTHS = (16, 24, 32, 37, 48, 64, 70)


def model_description(seed, layers, trains=None, scale=1):
    """`scale` multiplies the rows. With `trains` unset, the seed decides."""
    chance = random.Random(seed)
    model = Model(chance)
    if chance.random() < 0.3:
        x = model.input(chance.choice((1, 2, 3)) * scale, chance.choice((3, 8, 17)), chance.choice((9, 12)), 10)
        kinds = (model.convolution, model.convolution, model.depthwise, model.pooling, model.batch_norm)
    else:
        x = model.input(chance.choice((16, 24, 40)) * scale, chance.choice(WIDTHS))
        kinds = (model.dense, model.dense, model.attention, model.gated, model.layer_norm, model.softmax)
    for layer in range(layers):
        x = (chance.choice(kinds) if layer else kinds[0])(x)
    trains = chance.random() < 0.5 if trains is None else trains
    return model.sketch.parse(x, *(model.backward(x) if trains else ()))


def transformer_description(layers, rows=32, width=64):
    model = Model(random.Random(0))
    x = model.input(rows, width)
    for _ in range(layers):
        model.chance.seed(0)  # equal layers
        x = model.add(x, model.attention(model.layer_norm(x), heads=4))
        hidden = model.activate(model.linear(model.layer_norm(x), 4 * width), "GeLU")
        x = model.add(x, model.linear(hidden, width))
    return model.sketch.parse(x)


class Model:
    """Each op goes on a tape, with the function that gives its operands' gradients."""

    def __init__(self, chance):
        self.chance, self.sketch, self.tape, self.weights = chance, Sketch(), [], []
        self.op = self.sketch.op

    def input(self, *shape):
        return self.sketch.input(shape)

    def weight(self, *shape):
        self.weights.append(self.input(*shape))
        return self.weights[-1]

    def taped(self, y, operands, slopes):
        self.tape.append((y, operands, slopes))
        return y

    def backward(self, y):
        slopes = {y["tensor_name"]: self.input(*y["shape"])}
        for result, operands, function in reversed(self.tape):
            for x, slope in zip(operands, function(slopes[result["tensor_name"]])):
                earlier = slopes.get(x["tensor_name"])
                slopes[x["tensor_name"]] = self.op("Add", earlier, slope) if earlier else slope
        return [self.update(weight, slopes[weight["tensor_name"]]) for weight in self.weights]

    def update(self, weight, slope):
        if self.chance.random() < 0.5:
            return slope
        moved = self.op("Sub", weight, self.op("Mul", slope, self.sketch.constant(0.125)))
        return self.op("Assign", weight, moved, shape=[1])

    # Ops

    def total(self, x, *axes, name="ReduceSum"):
        shape = [1 if axis in axes else n for axis, n in enumerate(x["shape"])]
        return self.op(name, x, self.sketch.constant(list(axes), "int64"), shape=shape, keep_dims=True)

    def summed_like(self, dy, x):
        shape = [1] * (len(dy["shape"]) - len(x["shape"])) + x["shape"]
        axes = [axis for axis, n in enumerate(shape) if n != dy["shape"][axis]]
        return self.op("Reshape", self.total(dy, *axes), shape=x["shape"]) if axes else dy

    def add(self, x, other):
        return self.taped(self.op("Add", x, other), (x, other), lambda dy: (dy, self.summed_like(dy, other)))

    def multiply(self, x, other):
        def slopes(dy):
            return self.op("Mul", dy, other), self.summed_like(self.op("Mul", dy, x), other)

        return self.taped(self.op("Mul", x, other), (x, other), slopes)

    def times(self, x, number):
        factor = self.sketch.constant(number)
        return self.taped(self.op("Mul", x, factor), (x,), lambda dy: [self.op("Mul", dy, factor)])

    def product(self, a, b, flip_a=False, flip_b=False):
        shape = [*a["shape"][:-2], a["shape"][-1 if flip_a else -2], b["shape"][-2 if flip_b else -1]]
        return self.op("BatchMatMul", a, b, shape=shape, transpose_a=flip_a, transpose_b=flip_b)

    def matmul(self, a, b, flip_b=False):
        def slopes(dy):
            return self.product(dy, b, False, not flip_b), self.product(*((dy, a) if flip_b else (a, dy)), True)

        return self.taped(self.product(a, b, False, flip_b), (a, b), slopes)

    def reshape(self, x, *shape):
        y = self.op("Reshape", x, shape=shape)
        return self.taped(y, (x,), lambda dy: [self.op("Reshape", dy, shape=x["shape"])])

    def swap(self, x):
        """The first two of three axes."""

        def swapped(z):
            return self.op("Transpose", z, shape=[z["shape"][axis] for axis in (1, 0, 2)], perm=[1, 0, 2])

        return self.taped(swapped(x), (x,), lambda dy: [swapped(dy)])

    def activate(self, x, name=None):
        name = name or self.chance.choice(("Tanh", "ReLU", "GeLU", "SiLU"))
        y = self.op(name, x)

        def slopes(dy):
            operands = {"Tanh": (y, dy), "GeLU": (dy, x, y)}.get(name, (dy, x))
            return [self.op("ReluGrad" if name == "ReLU" else f"{name}Grad", *operands)]

        return self.taped(y, (x,), slopes)

    # Layers

    def linear(self, x, width, has_bias=True):
        flip = self.chance.random() < 0.5
        y = self.matmul(x, self.weight(*[x["shape"][1], width][:: -1 if flip else 1]), flip)
        return self.add(y, self.weight(width)) if has_bias else y

    def dense(self, x):
        y = self.activate(self.linear(x, self.chance.choice(WIDTHS), self.chance.random() < 0.7))
        return self.add(y, x) if y["shape"] == x["shape"] else y

    def gated(self, x):
        width = self.chance.choice(WIDTHS)
        return self.multiply(self.activate(self.linear(x, width), "Tanh"), self.linear(x, width, False))

    def softmax(self, x):
        y, last = self.op("Softmax", x), len(x["shape"]) - 1

        def slopes(dy):
            return [self.op("Mul", y, self.op("Sub", dy, self.total(self.op("Mul", dy, y), last)))]

        return self.taped(y, (x,), slopes)

    def attention(self, x, heads=None):
        (rows, width), heads = x["shape"], heads or self.chance.choice((1, 2, 4))
        size = max(4, width // heads)
        query, key, value = (
            self.swap(self.reshape(self.linear(x, heads * size, False), rows, heads, size)) for _ in range(3)
        )
        weights = self.softmax(self.times(self.matmul(query, key, True), 2 / math.sqrt(size)))
        mixed = self.reshape(self.swap(self.matmul(weights, value)), rows, heads * size)
        return self.add(self.linear(mixed, width, False), x)

    def normalise(self, x, *axes):
        def mean(z):
            return self.total(z, *axes, name="ReduceMean")

        centred = self.op("Sub", x, mean(x))
        scale = self.op("Rsqrt", self.op("Add", mean(self.op("Square", centred)), self.sketch.constant(1e-3)))
        y = self.op("Mul", centred, scale)

        def slopes(dy):
            rest = self.op("Sub", self.op("Sub", dy, mean(dy)), self.op("Mul", y, mean(self.op("Mul", dy, y))))
            return [self.op("Mul", rest, scale)]

        return self.taped(y, (x,), slopes)

    def layer_norm(self, x):
        return self.multiply(self.normalise(x, 1), self.weight(x["shape"][1]))

    def batch_norm(self, x):
        return self.activate(self.add(self.normalise(x, 0, 2, 3), self.weight(x["shape"][1], 1, 1)))

    def convolution(self, x, outputs=None, group=1):
        (batch, channels, tall, wide), chance = x["shape"], self.chance
        outputs, size = outputs or chance.choice((4, 16, 19, 32)), chance.choice((1, 3, 3))
        stride = chance.choice((1, 1, 2)) if min(tall, wide) > 5 else 1
        weights = self.weight(outputs, channels // group, size, size)
        attrs = {"pad_mode": "same", "stride": [1, 1, stride, stride], "group": group}
        y = self.op("Conv2D", x, weights, shape=[batch, outputs, -(-tall // stride), -(-wide // stride)], **attrs)

        def slopes(dy):
            dx = self.op("Conv2DBackpropInput", dy, weights, shape=x["shape"], **attrs)
            return dx, self.op("Conv2DBackpropFilter", dy, x, shape=weights["shape"], **attrs)

        return self.activate(self.taped(y, (x, weights), slopes))

    def depthwise(self, x):
        return self.convolution(x, x["shape"][1], x["shape"][1])

    def pooling(self, x):
        name, attrs = self.chance.choice(("MaxPool", "AvgPool")), {"kernel_size": 2, "strides": 1, "pad_mode": "same"}
        y = self.op(name, x, **attrs)
        return self.taped(y, (x,), lambda dy: [self.op(f"{name}Grad", x, y, dy, **attrs)])
