"""Turns a convolution of large images, with its gradients, into a sweep over bands of their rows.

A product needs its image padded, with the channels last. Inside a network the op before writes it so, and the op after
reads it so. Where the image is the kernel's input and the result its output, each band is copied just as it is needed.
"""

import math
from typing import NamedTuple

from kbuild.compiler.ir.layout import Layout
from kbuild.compiler.ir.sweeps import BlockGraph, Grid, Sweep, Window
from kbuild.compiler.passes.links import Links
from kbuild.compiler.passes.pins import Pins, key_of
from kbuild.compiler.passes.rewrite import builder_after, without_unused_ops
from kbuild.description.builder import Builder
from kbuild.description.dtypes import INT32
from kbuild.description.graph import CHANNELS_FIRST, CHANNELS_LAST, Graph, Op, Output, Tensor
from kbuild.description.sizes import divisors, is_known

BANDS = "bands"  # the pin that sweeps images of any size
_LEAST_BYTES = 4 << 20  # of all the padded images; fewer stay in the cache
_AIMED_PIXELS = 448  # in a band, so that copying the weights for each costs little
_AIMED_SEGMENTS = 64


def sweep_convolutions(graph: Graph, pins: Pins) -> Graph:
    least = 0 if pins.everywhere == f"convolution.{BANDS}" else _LEAST_BYTES
    images = (op.inputs[0] for op in graph.ops if op.name == "Windows")
    if not is_known(*(x.size for x in graph.inputs)) or not any(x.nbytes > least for x in images):
        return graph
    links, b = Links(without_unused_ops(graph)), builder_after(graph)
    made: set[int] = set()
    for op in links.graph.ops:
        found = op.name == "MatMul" and _convolution(links, op, least)
        if found and (result := _sweep(b, links, op, found)):
            made.add(result.id)
        elif op.output.id not in made:
            b.append(op)
    return without_unused_ops(graph._replace(ops=tuple(b.ops)))


class _Convolution(NamedTuple):
    images: Tensor  # [N, C, H, W], as the kernel is given them
    pad: Op | None
    windows: Op
    is_for_weights: bool  # the product sums over the pixels


def _keeps_order(op: Op) -> bool:
    if op.name == "Slice":
        return op.output.shape == op.inputs[0].shape and set(op.attrs["steps"]) == {1}
    if op.name != "Transpose":
        return op.name == "Reshape" or (op.name == "Concat" and len(op.inputs) == 1)
    moved = [axis for axis in op.attrs["perm"] if op.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _source(links: Links, x: Tensor) -> Tensor:
    """The earliest tensor with the same elements in the same order."""
    while (op := links.producers.get(x.id)) and _keeps_order(op):
        x = op.inputs[0]
    return x


def _given_images(links: Links, x: Tensor) -> Tensor | None:
    """The kernel's input that `x` has with its channels last."""
    op = links.made_by(_source(links, x), "Transpose")
    is_given = op and op.attrs["perm"] == CHANNELS_LAST and op.inputs[0].id not in links.producers
    return op.inputs[0] if op and is_given and op.inputs[0].value is None else None


def _convolution(links: Links, product: Op, least_bytes: int) -> _Convolution | None:
    left = _source(links, product.inputs[0])
    turning = links.made_by(left, "Transpose")
    is_for_weights = bool(turning and turning.attrs["perm"] == (0, 2, 1) and left.shape == product.inputs[0].shape)
    windows = links.made_by(_source(links, turning.inputs[0]) if turning and is_for_weights else left, "Windows")
    if not windows or product.output.shape[:-2] != (1,) or windows.inputs[0].nbytes <= least_bytes:
        return None
    pixels, depth = math.prod(windows.output.shape[:3]), math.prod(windows.output.shape[3:])
    if (
        product.inputs[0].shape[1:] != ((depth, pixels) if is_for_weights else (pixels, depth))
        or not product.output.size
    ):
        return None
    pad = links.made_by(_source(links, windows.inputs[0]), "Pad")
    pad = pad if pad and pad.output.shape == windows.inputs[0].shape else None
    unpadded = pad.inputs[0] if pad else windows.inputs[0]
    if pad and (repr(pad.inputs[1].value) != "(0.0,)" or pad.output.shape[::3] != unpadded.shape[::3]):
        return None
    images = _given_images(links, unpadded)
    is_whole = images and images.shape == tuple(unpadded.shape[axis] for axis in CHANNELS_FIRST)
    return _Convolution(images, pad, windows, is_for_weights) if images and is_whole else None


def _as_result(links: Links, x: Tensor, pixels: tuple[int, ...]) -> Tensor | None:
    """The kernel's result with the channels first, as images of these pixels, if that is all that it is used for."""
    while x.id not in links.results and len(readers := links.readers[x.id]) == 1:
        if not _keeps_order(op := readers[0]):
            is_turned = op.name == "Transpose" and op.attrs["perm"] == CHANNELS_FIRST and x.shape[:3] == pixels
            return op.output if is_turned and op.output.id in links.results else None
        x = op.output
    return None


class _Band:
    """The graph for some rows of one image's result."""

    def __init__(self, outer: Builder, convolution: _Convolution, grid: Grid) -> None:
        self.b, self.operands, self._grid = Builder(), list[Tensor](), grid
        self.inputs: list[tuple[Tensor, Window]] = []
        images, pad, windows, _ = convolution
        (stride, _), (dilation, _), shape = windows.attrs["strides"], windows.attrs["dilations"], windows.output.shape
        top, left = pad.attrs["head"][1:3] if pad else (0, 0)
        # A row outside the image is looked up as zeros.
        positions = outer.apply("Sub", outer.iota(windows.inputs[0].shape[1:2], 0, INT32), top)
        seen = self.read(positions, ((grid.height - 1) * stride + (shape[3] - 1) * dilation + 1,), 0, stride)
        rows = self.b.gather(self.read(images, images.shape[1:], images.size // grid.batches), seen, 1)
        turned = self.b.transpose(self.b.reshape(rows, (1, *rows.shape)), CHANNELS_LAST)
        padded = self.b.pad(turned, (0, 0, left, 0), (0, 0, windows.inputs[0].shape[2] - images.shape[3] - left, 0))
        own = self.b.windows(padded, (grid.height, shape[2]), shape[3:5], **windows.attrs)
        self.windows = self.b.reshape(own, (grid.height * shape[2], math.prod(shape[3:])))

    def starts(self, image_stride: int) -> Layout:
        return Layout.of((self._grid.batches, self._grid.segments), (image_stride, 0))

    def read(self, x: Tensor, shape: tuple[int, ...], image_stride: int, row_stride: int = 0) -> Tensor:
        self.operands.append(x)
        return self.input(x, shape, Window(len(self.operands) - 1, self.starts(image_stride), row_stride))

    def input(self, like: Tensor, shape: tuple[int, ...], window: Window) -> Tensor:
        self.inputs.append((x := self.b.tensor(shape, like.dtype), window))
        return x

    def done(self, outputs: list[tuple[Tensor, Window]], writes: dict[int, Tensor]) -> BlockGraph:
        tensors = tuple(x for x, _ in self.inputs), tuple(self.b.ops), tuple(Output(x, x) for x, _ in outputs)
        return BlockGraph(Graph(*tensors, writes), tuple(window for _, window in (*self.inputs, *outputs)))


def _sweep(b: Builder, links: Links, product: Op, convolution: _Convolution) -> Tensor | None:
    """Gives the tensor that it has added ops for, if it can do without the product."""
    (batch, down, across, *_), result, right = convolution.windows.output.shape, product.output, product.inputs[1]
    height = max(n for n in divisors(down) if n == 1 or n * across <= _AIMED_PIXELS * 3 // 2)
    grid, channels = Grid(batch, down, across, height, across, down // height), result.shape[-1]
    totals: tuple[tuple[Window, int], ...] = ()
    if convolution.is_for_weights:
        slopes, room = _given_images(links, right), convolution.images.size // (4 * batch * result.size)
        if not slopes or slopes.shape != (batch, channels, down, across) or (not room and batch > 16):
            return None
        grid = grid._replace(segments=max(1, min(grid.segments, room, -(-_AIMED_SEGMENTS // batch))))
        band, sums = _Band(b, convolution, grid), Window(None, Layout.of([batch * grid.segments], [result.size]))
        planes = band.read(slopes, (channels, down * across), slopes.size // batch, across)
        own = band.b.take(planes, 1, range(height * across))
        part = band.b.matmul(band.b.swap_last_axes(band.windows), band.b.swap_last_axes(own))
        total = band.b.apply("Add", band.input(part, part.shape, sums), part)
        body, size, totals = (
            band.done([], {len(band.inputs) - 1: total}),
            sums.segments.size * result.size,
            ((sums, result.size),),
        )
    elif images := _as_result(links, result, (batch, down, across)):
        band, result = _Band(b, convolution, grid), images
        part = band.b.swap_last_axes(band.b.matmul(band.windows, band.read(right, right.shape[1:], 0)))
        window = Window(
            None, band.starts(result.size // batch), across, layout=Layout.of(part.shape, (down * across, 1))
        )
        body, size = band.done([(part, window)], {}), result.size
    else:
        return None
    sweep = Sweep(key_of((grid, body)), "convolution", "", grid, body, None, totals, None)
    flat = b.add("Sweep", band.operands, (size,), result.dtype, sweep=sweep)
    whole = b.reduce("ReduceSum", b.reshape(flat, (size // result.size, result.size)), [0]) if totals else flat
    b.append(Op("Reshape", (whole,), result, {}, product.origin))
    return result
