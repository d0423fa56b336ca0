"""A tensor as the graph engine lays it out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.description.graph import Shape
from kbuild.description.json_reader import WrittenTensor

ND, NZ = "ND", "FRACTAL_NZ"
BLOCK = 16  # the side of one square of FRACTAL_NZ
_PLAIN_FORMATS = frozenset({"", "DefaultFormat", ND, "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC"})
_ENGINE_TYPES = {"float": "float32", "double": "float64"}


class EngineError(Exception):
    """What the graph engine asks for does not fit the description."""


class Placed(NamedTuple):
    dtype: str
    format: str  # ND for every row-major layout
    shape: Shape  # in memory
    logical: Shape  # in the model, before it was packed into `format`

    @classmethod
    def declared(cls, tensor: WrittenTensor) -> "Placed":
        layout = _format(tensor.format)
        return cls(tensor.type_name, layout, tensor.shape, _unpacked(tensor.shape) if layout == NZ else tensor.shape)

    @classmethod
    def given(cls, argument: Any, declared: WrittenTensor) -> "Placed":
        """From one of the engine's arguments."""
        if not isinstance(argument, Mapping) or not {"shape", "format", "dtype"} <= argument.keys():
            raise EngineError(f"the argument for {declared.name!r} needs a shape, a format and a dtype: {argument!r}")
        dtype = _ENGINE_TYPES.get(str(argument["dtype"]), str(argument["dtype"]))
        if (dtype, declared.type_name) == ("int8", "bool"):  # the engine's name for it
            dtype = "bool"
        shape = tuple(argument["shape"]) or (1,)
        placed = cls.declared(declared._replace(type_name=dtype, format=argument["format"], shape=shape))
        if placed.format != ND and "ori_shape" in argument and _format(argument.get("ori_format", ND)) == ND:
            return placed._replace(logical=tuple(argument["ori_shape"]) or (1,))
        return placed

    def lies_like(self, other: "Placed") -> bool:
        return (self.format, self.shape) == (other.format, other.shape)

    def written(self) -> dict[str, Any]:
        """Its keys in a description."""
        layout = "DefaultFormat" if self.format == ND else self.format
        keys = {"data_type": self.dtype, "format": layout, "shape": list(self.shape)}
        return keys | {"ori_format": "DefaultFormat", "ori_shape": list(self.logical)}


def fills_blocks(shape: Shape) -> bool:
    """Whether FRACTAL_NZ holds it with no padding."""
    return len(shape) > 1 and shape[-1] % BLOCK == shape[-2] % BLOCK == 0


def _format(name: str) -> str:
    return ND if name in _PLAIN_FORMATS else name


def _unpacked(fractal: Shape) -> Shape:
    if len(fractal) < 4 or min(fractal) < 0:
        return fractal
    *batch, across, down, height, width = fractal
    return (*batch, down * height, across * width)
