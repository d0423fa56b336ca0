"""Random descriptions, built from a seed."""

import copy
import json
import math
import random

import numpy as np

from kbuild.description import parse
from tests.support.describe import Sketch

EXTENTS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65)
LARGE_EXTENTS = (129, 257, 1000, 1024, 4099)
FLOATS = ("float32", "float32", "float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ON_NUMBERS = ("Add", "Sub", "Mul", "Add", "Mul", "Maximum", "Minimum", "RealDiv", "FloorDiv", "Mod", "FloorMod")
ON_FLOATS = ("Tanh", "Exp", "Erf", "Sin", "Floor", "Round", "Sqrt", "Log", "Reciprocal")
COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")


def random_description(seed, most_elements=5000, most_ops=10):
    generator = _Generator(random.Random(seed), most_elements)
    return generator.description(most_ops, generator.steps_for_any_size() + generator.steps_for_known_sizes())


def random_dynamic_pair(seed, most_ops=10):
    """A static description, and the same one with some of its extents unknown."""
    chance = random.Random(seed)
    generator = _Generator(chance, 3000)
    static = generator.description(most_ops, generator.steps_for_any_size())
    document = copy.deepcopy(static.document)
    hidden = {extent for x in static.graph.inputs for extent in x.shape if extent != 1 and chance.random() < 0.7}
    inputs = [group[0] for group in document["input_desc"]]
    for owner in (document, *document["op_desc"]):
        for tensor in (tensor for group in (*owner["input_desc"], owner["output_desc"]) for tensor in group):
            if "value" not in tensor:
                tensor["shape"] = [-1 if extent in hidden else extent for extent in tensor["shape"]]
    if not any(op["name"] in ("Assign", "Reshape") for op in document["op_desc"]):
        for tensor in inputs:
            tensor["shape"] = [-1 if extent == 1 and chance.random() < 0.5 else extent for extent in tensor["shape"]]
    return static, parse(json.dumps(document).encode())


class _Generator:
    def __init__(self, chance, most_elements):
        self.chance, self.most, self.sketch = chance, most_elements, Sketch()
        self.pool, self.results = [], []

    def steps_for_any_size(self):
        often = [self.reduce, self.transpose, self.unary]
        return [self.binary] * 5 + often * 2 + [self.select, self.cast, self.assign, self.add_axis]

    def steps_for_known_sizes(self):
        moves = [self.reshape, self.reshape, self.broadcast, self.slice, self.concat, self.pad, self.gather]
        return [*moves, self.matmul, self.normalise, self.scan, self.segment_sum]

    def description(self, most_ops, steps):
        chance = self.chance
        self.pool.append(self.sketch.input(self.shape(), self.dtype()))
        for _ in range(chance.randint(1, most_ops)):
            made = chance.choice(steps)(self.pool[-1] if chance.random() < 0.7 else chance.choice(self.pool))
            if made:
                self.pool.append(made)
        outputs = [self.pool[-1], *(x for x in self.pool[:-1] if chance.random() < 0.2), *self.results]
        return self.sketch.parse(*outputs)

    def dtype(self):
        return self.chance.choice(FLOATS if self.chance.random() < 0.75 else INTEGERS)

    def extent(self, room):
        if self.chance.random() < 0.015:
            return 0
        extents = EXTENTS + LARGE_EXTENTS * (3 if self.most > 50_000 else 1)
        return self.chance.choice([n for n in extents if n <= max(1, room)])

    def shape(self):
        shape = []
        for _ in range(self.chance.randint(1, 4)):
            shape.append(self.extent(self.most // size_of(shape)))
        self.chance.shuffle(shape)
        return shape

    def partner(self, x):
        """A tensor that broadcasts against `x`: an earlier one if possible."""
        fitting = [y for y in self.pool if y["data_type"] == x["data_type"] and self.joint_shape(x, y) is not None]
        if self.chance.random() < 0.5:
            return self.chance.choice(fitting or [x])
        if self.chance.random() < 0.2:
            return self.sketch.constant(self.chance.randint(1, 3), x["data_type"])
        shape = [n if self.chance.random() < 0.7 else 1 for n in x["shape"]]
        return self.sketch.input(shape[self.chance.randrange(len(shape)) :], x["data_type"])

    def joint_shape(self, *tensors):
        try:
            shape = np.broadcast_shapes(*(x["shape"] for x in tensors))
        except ValueError:
            return None
        return shape if size_of(shape) <= 2 * self.most else None

    def elementwise(self, name, *operands, dtype=None):
        shape = self.joint_shape(*operands)
        return shape and self.sketch.op(name, *operands, shape=shape, dtype=dtype)

    def binary(self, x):
        return self.elementwise(self.chance.choice(ON_NUMBERS), *self.chance.sample([x, self.partner(x)], 2))

    def unary(self, x):
        names = ("Abs", "Neg", "Sign") + (ON_FLOATS if "float" in x["data_type"] else ())
        return self.sketch.op(self.chance.choice(names), x)

    def select(self, x):
        condition = self.elementwise(self.chance.choice(COMPARISONS), x, self.partner(x), dtype="bool")
        if condition and self.chance.random() < 0.3:
            self.results.append(self.reduce(condition) if self.chance.random() < 0.5 else condition)
        return condition and self.elementwise("Select", condition, x, self.partner(x), dtype=x["data_type"])

    def cast(self, x):
        return self.sketch.op("Cast", x, dtype=self.dtype())

    def integers(self, values):
        return self.sketch.constant(list(values), "int64")

    def reduce(self, x):
        rank, keep = len(x["shape"]), self.chance.random() < 0.6
        axes = self.chance.sample(range(rank), self.chance.randint(1, rank))
        shape = [1 if axis in axes else n for axis, n in enumerate(x["shape"]) if keep or axis not in axes]
        names = (
            ("ReduceAll", "ReduceAny") if x["data_type"] == "bool" else ("ReduceSum",) * 3 + ("ReduceMax", "ReduceMin")
        )
        return self.sketch.op(self.chance.choice(names), x, self.integers(axes), shape=shape or [1], keep_dims=keep)

    def normalise(self, x):
        """Reduces the last axes and broadcasts them back, as a softmax does."""
        kept = self.chance.randrange(len(x["shape"]))
        axes, shape = range(kept, len(x["shape"])), x["shape"][:kept] + [1] * (len(x["shape"]) - kept)
        for name in self.chance.sample(("ReduceMax", "ReduceSum"), self.chance.randint(1, 2)):
            total = self.sketch.op(name, x, self.integers(axes), shape=shape, keep_dims=True)
            x = self.sketch.op("Sub", x, self.unary(total) if self.chance.random() < 0.5 else total)
        return x

    def reshape(self, x):
        rest, shape = math.prod(x["shape"]), []
        while rest and len(shape) < 3 and self.chance.random() < 0.7:
            shape.append(self.chance.choice([n for n in range(1, 70) if rest % n == 0]))
            rest //= shape[-1]
        return self.sketch.op("Reshape", x, shape=[*shape, rest])

    def add_axis(self, x):
        axis = self.chance.randint(0, len(x["shape"]))
        return self.sketch.op("Reshape", x, shape=[*x["shape"][:axis], 1, *x["shape"][axis:]])

    def transpose(self, x):
        perm = self.chance.sample(range(len(x["shape"])), len(x["shape"]))
        return self.sketch.op("Transpose", x, self.integers(perm), shape=[x["shape"][axis] for axis in perm])

    def broadcast(self, x):
        shape = list(x["shape"] if len(x["shape"]) > 3 else [1, *x["shape"]])
        for axis in range(len(shape)):
            if shape[axis] == 1:
                shape[axis] = self.extent(self.most // size_of(shape))
        return self.sketch.op("BroadcastTo", x, shape=shape)

    def slice(self, x):
        bounds = []
        for n in x["shape"]:
            low, high, step = self.chance.randint(0, n // 3), n - self.chance.randint(0, n // 3), 1
            if self.chance.random() < 0.4:
                step = self.chance.choice((2, 3, 5, -1, -2))
            bounds.append((low, high, step) if step > 0 else (high - 1 - n, low - 1 - n, step))
        shape = [len(range(n)[slice(*bound)]) for n, bound in zip(x["shape"], bounds)]
        return self.sketch.op("StridedSlice", x, *map(self.integers, zip(*bounds)), shape=shape)

    def concat(self, x):
        axis, other, shape = self.chance.randrange(len(x["shape"])), list(x["shape"]), list(x["shape"])
        other[axis] = self.extent(other[axis])
        pieces = self.chance.sample([x, x, self.sketch.input(other, x["data_type"])], self.chance.randint(2, 3))
        shape[axis] = sum(piece["shape"][axis] for piece in pieces)
        return self.sketch.op("Concat", *pieces, shape=shape, axis=axis) if size_of(shape) < 3 * self.most else None

    def pad(self, x):
        head, tail = ([self.chance.choice((0, 0, 1, 2)) for _ in x["shape"]] for _ in range(2))
        shape = list(map(sum, zip(head, x["shape"], tail)))
        fits = size_of(shape) < 3 * self.most
        return self.sketch.op("PadAkg", x, shape=shape, head=head, tail=tail, pad_val=1) if fits else None

    def gather(self, x):
        axis, shape = self.chance.randrange(len(x["shape"])), list(x["shape"])
        shape[axis] = self.extent(2 * shape[axis])
        indices = self.sketch.input([shape[axis]], self.chance.choice(("int32", "int64")))
        return self.sketch.op("Gather", x, indices, self.integers([axis]), shape=shape)

    def segment_sum(self, x):
        count = self.extent(x["shape"][0])
        segments = self.sketch.input(x["shape"][:1], "int32")
        return self.sketch.op("UnsortedSegmentSum", x, segments, shape=[count, *x["shape"][1:]], num_segments=count)

    def matmul(self, x):
        if len(x["shape"]) < 2:
            return None
        flip_a, flip_b = self.chance.random() < 0.3, self.chance.random() < 0.3
        rows, depth = x["shape"][-2:][:: -1 if flip_a else 1]
        batch = x["shape"][:-2] if self.chance.random() < 0.5 else []
        columns = self.extent(min(300, 2 * self.most // size_of([*x["shape"][:-2], max(rows, depth)])))
        right = self.sketch.input([*batch, *[depth, columns][:: -1 if flip_b else 1]], x["data_type"])
        shape = [*x["shape"][:-2], rows, columns]
        return self.sketch.op("BatchMatMul", x, right, shape=shape, transpose_a=flip_a, transpose_b=flip_b)

    def scan(self, x):
        flags = {flag: self.chance.random() < 0.3 for flag in ("exclusive", "reverse")}
        return self.sketch.op("CumSum", x, self.integers([self.chance.randrange(len(x["shape"]))]), **flags)

    def assign(self, x):
        same = [y for y in self.sketch.inputs if (y["shape"], y["data_type"]) == (x["shape"], x["data_type"])]
        target = self.chance.choice(same) if same else self.sketch.input(x["shape"], x["data_type"])
        self.results.append(self.sketch.op("Assign", target, x, shape=[1]))


def size_of(shape):
    """As if no axis were empty, since a later op may fill one."""
    return math.prod(max(1, n) for n in shape)
