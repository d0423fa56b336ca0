"""The description of one matrix product."""

from tests.support.describe import Sketch


def product(rows, depth, columns, flip_a=False, flip_b=False, dtype="float32", then=None):
    sketch = Sketch()
    a, b = (
        sketch.input([rows, depth][:: 1 - 2 * flip_a], dtype),
        sketch.input([depth, columns][:: 1 - 2 * flip_b], dtype),
    )
    result = sketch.op("MatMul", a, b, shape=[rows, columns], transpose_a=bool(flip_a), transpose_b=bool(flip_b))
    return sketch.parse(sketch.op(then, result) if then else result)
