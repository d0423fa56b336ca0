"""Writes descriptions for tests."""

import itertools
import json

from kbuild.description import parse


class Sketch:
    """A description under construction. Tensors are the dictionaries that the format uses."""

    def __init__(self, name="Fused_test", process="cpu", **top_level):
        self.top_level = {"op": name, "process": process, "version": 2, "composite": True, "platform": "AKG"}
        self.top_level.update(top_level)
        self.inputs, self.ops = [], []
        self._numbers = itertools.count()

    def _tensor(self, prefix, shape, dtype, layout="DefaultFormat"):
        name = f"{prefix}_{next(self._numbers)}"
        return {"tensor_name": name, "name": name, "shape": list(shape), "data_type": dtype, "format": layout}

    def input(self, shape, dtype="float32", layout="DefaultFormat"):
        self.inputs.append(self._tensor("input", shape, dtype, layout))
        return self.inputs[-1]

    def constant(self, value, dtype="float32", shape=None):
        shape = shape or [len(value) if isinstance(value, list) else 1]
        return self._tensor("input", shape, dtype) | {"value": value}

    def op(self, name, *inputs, shape=None, dtype=None, layout="DefaultFormat", **attrs):
        """The output has the first input's shape and type unless they are given."""
        declared = (inputs[0]["shape"] if shape is None else shape, dtype or inputs[0]["data_type"], layout)
        return self.op_with_outputs(name, inputs, [declared], **attrs)[0]

    def op_with_outputs(self, name, inputs, declared, **attrs):
        """`declared` holds each output's shape and type."""
        outputs = [self._tensor("output", *output) for output in declared]
        listed = [{"name": key, "value": value, "data_type": _attr_type(value)} for key, value in attrs.items()]
        groups = [[tensor] for tensor in inputs]
        self.ops.append({"name": name, "attr": listed or None, "input_desc": groups, "output_desc": outputs})
        return outputs

    def document(self, *outputs):
        inputs = [[tensor] for tensor in self.inputs] or None
        whole = self.top_level | {"input_desc": inputs, "op_desc": self.ops, "output_desc": list(outputs)}
        return json.loads(json.dumps(whole))

    def text(self, *outputs):
        return json.dumps(self.document(*outputs)).encode()

    def parse(self, *outputs):
        return parse(self.text(*outputs))


def _attr_type(value):
    return "listInt" if isinstance(value, list | tuple) else type(value).__name__
