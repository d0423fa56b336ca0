"""A kernel's steps come out right however the caller runs its tasks."""

import numpy as np
import pytest

from kbuild.runtime.loader import Kernel
from kbuild.verify import Runtime, sample_inputs
from tests.support.describe import Sketch
from tests.support.native import files_of, results_of


def layers():
    sketch = Sketch()
    x = sketch.input([150, 200])
    for _ in range(3):
        x = sketch.op("Softmax", sketch.op("MatMul", x, sketch.input([200, 200])), axis=0)
    return sketch.parse(x)


class OneAfterAnother(Runtime):
    def __init__(self, order):
        super().__init__(len(order))
        self.order = order

    def _launch(self, task, data, ignored):
        self.launches += 1
        for number in self.order:
            task(number, self.threads, data)
        return 0


@pytest.mark.parametrize("order", [[0], [0, 1, 2], [2, 0, 1], list(range(99, -1, -1))])
def test_tasks_that_run_one_after_another_give_the_same_bits(order):
    description = layers()
    inputs, runtime, result = sample_inputs(description.graph), OneAfterAnother(order), np.empty((150, 200), "f")
    with Kernel(files_of(description)[".so"], description.name) as kernel:
        kernel.bind(runtime.address, [*inputs, result])()
    runtime.finish()
    assert runtime.launches == 1
    np.testing.assert_array_equal(result, results_of(description, *inputs, threads=5).outputs[0])
