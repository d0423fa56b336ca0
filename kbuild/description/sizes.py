"""Sizes that are known only when a kernel is called.

A `Size` is a polynomial in the unknown extents, and stands wherever an int does. Its arithmetic is exact, and gives a
plain int when the unknowns cancel. So most code needs no care for it, given three rules:

- `a == b` says that the two are equal in every call. `a != b`, and a size taken as true, say only that they may differ.
- What needs the value, such as `range(a)`, or an `a < b` that depends on the call, raises `UnknownSizeError`.
- A choice that affects only speed goes by `hint(a)`, a guess at the value.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from kbuild.description.errors import UnsupportedOpError

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # as a real int, it would have a value that `range` or a format could take without a word


class UnknownSizeError(UnsupportedOpError):
    def __init__(self) -> None:
        super().__init__("needs known sizes; --dim gives them")


@dataclass(frozen=True, order=True)
class Atom:
    """A factor that is no polynomial itself, and is never negative. Its text identifies it.

    | kind | operands | value |
    |---|---|---|
    | `extent` | an argument's position, an axis | what the caller passes |
    | `div` | a, b | a // b, and a if b is 0 |
    | `min`, `max` | any number | |
    | `broadcast` | any number | the first that is not 1, or else 1 |
    | `differs` | a, b | 0 if they are equal, and else 1 |
    | `sum` | a polynomial | its value, which a call must make at least 1; see `as_extent` |
    """

    text: str
    kind: str = field(compare=False)
    operands: tuple[int, ...] = field(compare=False)
    least: int = field(compare=False)
    hint: int = field(compare=False)


Terms = Mapping[tuple[Atom, ...], int]  # the coefficient of each sorted product


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _summed(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> int:
    total: dict[tuple[Atom, ...], int] = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    total = {atoms: coefficient for atoms, coefficient in sorted(total.items()) if coefficient}
    return Size(total) if any(total) else total.get((), 0)


_methods = itertools.count()


def _on_sizes(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    number = next(_methods)

    def checked(self: Any, other: Any) -> Any:
        if isinstance(other, float):
            raise UnknownSizeError
        if not isinstance(other, int | Size):
            return NotImplemented
        # By identity, since equal sizes from two graphs may have other least values.
        key = (number, other, 0) if isinstance(other, int) else (number, 0, id(other))
        if not (known := self.results.get(key)) or (key[2] and known[0] is not other):
            known = self.results[key] = other, method(self, other)
        return known[1]

    return checked


def _product(a: int, b: int) -> int:
    pairs = itertools.product(terms_of(a).items(), terms_of(b).items())
    return _summed((tuple(sorted(left + right)), x * y) for (left, x), (right, y) in pairs)


def _quotient(a: int, b: int) -> int:
    whole, rest = split(a, b)
    if rest == 0:
        return whole
    if not isinstance(rest, Size) and not isinstance(b, Size):
        return whole + rest // b
    if surely_at_least(a, 0):
        least = 0 if isinstance(b, Size) else least_of(a) // b
        return _atom("div", (a, b), least, hint(a) // max(1, hint(b)))
    if not surely_at_least(0, a):
        raise UnknownSizeError
    top = b - 1 - a  # to round a negative number down is to round its opposite up
    least = min(1, least_of(-a)) if isinstance(b, Size) else least_of(top) // b
    return -_atom("div", (top, b), least, hint(top) // max(1, hint(b)))


def _is_less(a: int, b: int) -> bool:
    if surely_at_least(b, a + 1):
        return True
    if surely_at_least(a, b):
        return False
    raise UnknownSizeError


class Size(_Integer):
    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(tuple(terms.items()))
        self.hint = sum(n * math.prod(atom.hint for atom in atoms) for atoms, n in terms.items())
        self.results: dict[tuple[int, int, int], tuple[Any, Any]] = {}  # equal layers repeat the same arithmetic

    __add__ = __radd__ = _on_sizes(lambda a, b: _summed([*a.terms.items(), *terms_of(b).items()]))
    __sub__, __rsub__ = _on_sizes(lambda a, b: a + -b), _on_sizes(lambda a, b: -a + b)
    __mul__ = __rmul__ = _on_sizes(_product)
    __floordiv__, __rfloordiv__ = _on_sizes(_quotient), _on_sizes(lambda a, b: _quotient(b, a))
    __mod__, __rmod__ = _on_sizes(lambda a, b: a - a // b * b), _on_sizes(lambda a, b: b - b // a * a)
    __lt__, __gt__ = _on_sizes(_is_less), _on_sizes(lambda a, b: _is_less(b, a))
    __ge__, __le__ = _on_sizes(lambda a, b: not _is_less(a, b)), _on_sizes(lambda a, b: not _is_less(b, a))

    def __neg__(self) -> int:
        return self * -1  # type: ignore[no-any-return]

    def __abs__(self) -> int:
        if surely_at_least(self, 0):
            return self
        if surely_at_least(0, self):
            return -self
        raise UnknownSizeError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        products = ([str(n)] * (n != 1 or not atoms) + [atom.text for atom in atoms] for atoms, n in self.terms.items())
        text = " + ".join(map("*".join, products))
        return f"({text})" if len(self.terms) > 1 else text

    @functools.cached_property
    def is_never_negative(self) -> bool:
        """Writes each atom as its least value plus an excess, and looks for a negative coefficient."""
        if min(self.terms.values()) > 0:
            return True
        shifted = _summed(
            (tuple(x for x in picks if x), n * math.prod(atom.least for atom, x in zip(atoms, picks) if not x))
            for atoms, n in self.terms.items()
            for picks in itertools.product(*((atom, None) for atom in atoms))
        )
        return min(terms_of(shifted).values()) >= 0 or (bool(sums_in(self)) and surely_at_least(spelled_out(self), 0))

    split = _on_sizes(lambda a, b: _split(a, b))

    def _needs_value(self, *_: object) -> NoReturn:
        raise UnknownSizeError

    __index__ = __float__ = __truediv__ = __rtruediv__ = __divmod__ = __rdivmod__ = bit_length = _needs_value


def _atom(kind: str, operands: tuple[int, ...], least: int, guess: int) -> int:
    return Size({(Atom(f"{kind}({', '.join(map(str, operands))})", kind, operands, least, guess),): 1})


def unknown_extent(argument: int, axis: int, least: int, guess: int) -> int:
    return Size({(Atom(f"n{argument}_{axis}", "extent", (argument, axis), least, guess),): 1})


def block_extent(axis: int, least: int, most: int) -> int:
    """Of a block that a kernel cuts out of a known size. It is the extent of argument -1, and its hint is the most."""
    if least == most:
        return most
    return Size({(Atom(f"{'hw'[axis]}{least}to{most}", "extent", (-1, axis), least, most),): 1})


def as_extent(size: int) -> int:
    """A sum, such as a length less 1, becomes one factor. So a tensor's size stays a product, which loops can split."""
    if not isinstance(size, Size) or len(size.terms) == 1 or not isinstance(size := spelled_out(size), Size):
        return size
    if len(size.terms) == 1 or any(atom.kind != "extent" or atom.least < 1 for atoms in size.terms for atom in atoms):
        return size
    if (common := common_divisor(size)) != 1:  # so that `3*n - 3` is the same as three times `n - 1`
        return common * as_extent(size // common)
    least = max(1, least_of(size)) if surely_at_least(size, least_of(size)) else 1
    return Size({(Atom(str(size), "sum", (size,), least, max(1, size.hint)),): 1})


def sums_in(size: int) -> set[int]:
    """Those that `as_extent` has made factors of."""
    return {atom.operands[0] for atoms in terms_of(size) for atom in atoms if atom.kind == "sum"}


def spelled_out(size: int) -> int:
    """Undoes `as_extent`."""
    if not sums_in(size):
        return size
    return sum(
        n * math.prod(x.operands[0] if x.kind == "sum" else Size({(x,): 1}) for x in atoms)
        for atoms, n in terms_of(size).items()
    )


def only_atom(size: int, kind: str) -> Atom | None:
    """The atom of this kind that the size is, if it is one."""
    (atoms, coefficient), *others = terms_of(size).items()
    return atoms[0] if not others and coefficient == len(atoms) == 1 and atoms[0].kind == kind else None


def extents_in(size: int) -> set[Atom]:
    atoms = {atom for product in terms_of(size) for atom in product}
    return set().union(*([x] if x.kind == "extent" else set().union(*map(extents_in, x.operands)) for x in atoms))


def is_known(*sizes: object) -> bool:
    return Size not in map(type, sizes)


def hint(size: int) -> int:
    return size.hint if isinstance(size, Size) else size


def least_of(size: int) -> int:
    """Of a size that grows with its atoms."""
    return sum(n * math.prod(atom.least for atom in atoms) for atoms, n in terms_of(size).items())


def surely_at_least(a: int, b: int) -> bool:
    return difference.is_never_negative if isinstance(difference := a - b, Size) else difference >= 0


def split(a: int, b: int) -> tuple[int, int]:
    """Such that `a == whole * b + rest`. For ints it is `divmod`; otherwise `rest` is not sure to be below `b`."""
    if isinstance(a, Size):
        return a.split(b)  # type: ignore[no-any-return]
    return _split(a, b) if isinstance(b, Size) else divmod(a, b)


def _split(a: int, b: int) -> tuple[int, int]:
    if len(terms_of(b)) > 1:
        return (1, 0) if a == b else (0, a)
    ((divisors, factor),) = terms_of(b).items()
    parts = ((_without(atoms, divisors), n) for atoms, n in terms_of(a).items())
    whole = _summed((atoms, n // factor) for atoms, n in parts if atoms is not None and not (atoms and n % factor))
    return whole, a - whole * b


def _without(atoms: Sequence[Atom], divisors: Sequence[Atom]) -> tuple[Atom, ...] | None:
    rest = list(atoms)
    for atom in divisors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divides(a: int, b: int) -> bool:
    """Whether `b` is a multiple of `a` in every call."""
    return split(b, a)[1] == 0


def common_divisor(*sizes: int) -> int:
    """The greatest, of sizes that are products. A 0 is passed over."""
    if is_known(*sizes):
        return math.gcd(*sizes)
    terms = [term for size in sizes if size != 0 for term in terms_of(size).items()]
    shared: tuple[Atom, ...] = ()
    for atom in terms[0][0]:
        shared += (atom,) * all(_without(atoms, (*shared, atom)) is not None for atoms, _ in terms)
    return _summed([(shared, math.gcd(*(n for _, n in terms)))])


def divisors(size: int) -> list[int]:
    """Of a product, from the least to the greatest."""
    ((atoms, number),) = terms_of(size).items()
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    numbers = sorted({*small, *(number // n for n in small)})
    if not atoms:
        return numbers
    products = dict.fromkeys(some for count in range(len(atoms) + 1) for some in itertools.combinations(atoms, count))
    return sorted((_summed([(some, n)]) for some in products for n in numbers), key=hint)


def smaller(a: int, b: int) -> int:
    """Of sizes that are not negative."""
    if surely_at_least(b, a):
        return a
    return b if surely_at_least(a, b) else _of_all("min", a, b, min, min)


def larger(a: int, b: int) -> int:
    if surely_at_least(a, b):
        return a
    return b if surely_at_least(b, a) else _of_all("max", a, b, max, max)


def _of_all(kind: str, a: int, b: int, least: Callable[[int, int], int], guess: Callable[[int, int], int]) -> int:
    """For an operation whose operands may come in any order and any number of times. A chain of it is one atom."""
    members = {*_members(kind, a), *_members(kind, b)}
    ordered = tuple(sorted(members, key=lambda x: (len(str(x)), str(x))))
    return _atom(kind, ordered, least(_floor(a), _floor(b)), guess(hint(a), hint(b)))


def _members(kind: str, size: int) -> Sequence[int]:
    atom = only_atom(size, kind)
    return atom.operands if atom else [size]


def _floor(size: int) -> int:
    return max(0, least_of(size)) if surely_at_least(size, least_of(size)) else 0


def differs(a: int, b: int) -> int:
    """1 or 0."""
    return int(a != b) if a == b or is_known(a, b) else _atom("differs", (a, b), 0, int(hint(a) != hint(b)))


def broadcast(a: int, b: int) -> int:
    """The extent of the result, if the two are equal or one is 1."""
    if a == b or b == 1:
        return a
    if a == 1 or is_known(b):
        return b
    if is_known(a):
        return a
    return _of_all("broadcast", a, b, min, max)


def substituted(size: int, values: Mapping[Atom, int]) -> int:
    """With these unknown extents replaced."""

    if extent := only_atom(size, "extent"):
        return values.get(extent, size)

    def of_atom(atom: Atom) -> int:
        if atom.kind == "extent":
            return values.get(atom, Size({(atom,): 1}))
        return functools.reduce(_OPERATIONS[atom.kind], [substituted(x, values) for x in atom.operands])

    return sum(n * math.prod(map(of_atom, atoms)) for atoms, n in terms_of(size).items())


_OPERATIONS: Mapping[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // (b or 1),
    "min": smaller,
    "max": larger,
    "broadcast": broadcast,
    "differs": differs,
    "sum": lambda a, b: a + b,
}


class Condition(NamedTuple):
    """Two sizes that a call must make equal."""

    left: int
    right: int
    broadcasts: bool = False  # then either may also be 1
