"""What a rule may ask of the translation that calls it."""

from collections.abc import Mapping
from typing import Any, Protocol

from kbuild.description.builder import Builder
from kbuild.description.graph import Check, Shape, Tensor
from kbuild.description.json_reader import WrittenTensor
from kbuild.description.named_sizes import Names


class Progress(Protocol):
    """`translate.Translation` says what each of these is."""

    builder: Builder
    process: str
    version: int
    target_info: Mapping[str, Any]
    names: Names
    checks: list[Check]
    # What earlier ops have noted of their results, by name.
    unwritten: set[str]
    assign_results: set[str]
    atomic_sums: set[str]
    sticky_flags: set[str]
    subtrahends: set[str]
    integer_quotients: dict[str, tuple[Tensor, Tensor]]
    wrapped_indices: dict[str, Tensor]
    lstm_runs: dict[tuple[Tensor, ...], Any]

    @property
    def signed_zeros(self) -> set[str]: ...

    def operand(self, written: WrittenTensor, place: str) -> Tensor: ...

    def shape_by_symbols(self, written: WrittenTensor) -> Shape: ...

    def share_storage(self, name: str, original: str) -> None: ...

    def accumulate_into(self, name: str) -> None: ...

    def write(self, name: str, value: Tensor) -> None: ...
