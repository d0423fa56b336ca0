"""Resolves an object file from LLVM into plain bytes of code, so that no linker is needed."""

import struct
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kbuild.compiler.cpu import elf


class LinkError(Exception):
    """The code needs something from outside itself."""


class Linked(NamedTuple):
    code: bytes  # functions and then their constants
    functions: Mapping[str, range]  # where each one is, counted from the start of the whole image


def link(
    data: bytes, start: int = 0, end_symbol: str | None = None, placed: Mapping[str, int] = MappingProxyType({})
) -> Linked:
    """The code will lie `start` bytes into its image.

    Of the symbols that it does not define, `end_symbol` names what follows it, and the others are `placed` already.
    """
    header = elf.HEADER.unpack_from(data)
    machine, table, count = header[2], header[6], header[12]
    sections = [elf.Section(*row) for row in elf.SECTION.iter_unpack(data[table : table + count * elf.SECTION.size])]

    def contents(section: elf.Section) -> bytes:
        return data[section.offset : section.offset + section.size]

    image = bytearray(start)
    starts = {
        position: elf.append(image, contents(section), section.alignment)
        for position, section in enumerate(sections)
        if section.type == elf.PROGBITS and section.flags & elf.ALLOC
    }
    end = elf.append(image, b"", 64)

    symbol_table = next(section for section in sections if section.type == elf.SYMTAB)
    strings = contents(sections[symbol_table.link])
    addresses, functions = [], {}
    for name_at, info, _, section_number, value, size in elf.SYMBOL.iter_unpack(contents(symbol_table)):
        name = strings[name_at : strings.index(0, name_at)].decode()
        if name and not section_number and name != end_symbol and name not in placed:
            raise LinkError(f"the object needs the outside symbol {name!r}; this is a fault in kbuild")
        addresses.append(starts.get(section_number, placed.get(name, end)) + value)
        if info == elf.GLOBAL_FUNCTION:
            functions[name] = range(addresses[-1], addresses[-1] + size)

    patch = _patch_x86 if machine == elf.MACHINES["x86_64"] else _patch_arm
    for section in sections:
        if section.type == elf.RELA and section.info in starts:
            for offset, kind, symbol, addend in elf.RELOCATION.iter_unpack(contents(section)):
                place = starts[section.info] + offset
                word = int.from_bytes(image[place : place + 4], "little")
                patched = patch(kind, word, addresses[symbol] + addend, place)
                if patched is None:
                    raise LinkError(f"the object has a relocation of type {kind}; this is a fault in kbuild")
                struct.pack_into("<I", image, place, patched & 0xFFFFFFFF)
    return Linked(bytes(image[start:]), functions)


def link_all(objects: Sequence[bytes], start: int, placed: Mapping[str, int] = MappingProxyType({})) -> Linked:
    """One after another. Each may call the functions of those before it."""
    code, functions, starts = bytearray(), dict[str, range](), dict(placed)
    for data in objects:
        linked = link(data, start + len(code), placed=starts)
        code += linked.code
        functions |= linked.functions
        starts |= {name: place.start for name, place in linked.functions.items()}
    return Linked(bytes(code), functions)


def _patch_x86(kind: int, word: int, address: int, place: int) -> int | None:
    return address - place if kind in (2, 4) else None  # PC32, PLT32


# ADD_ABS_LO12_NC and LDST<bits>_ABS_LO12_NC, with the power of two that scales each one's offset.
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def _patch_arm(kind: int, word: int, address: int, place: int) -> int | None:
    if kind in _ARM_LOW_BITS:
        return word | (address & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    if kind == 275:  # ADR_PREL_PG_HI21
        pages = (address >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in (282, 283):  # JUMP26, CALL26
        return word | (address - place) >> 2 & 0x3FFFFFF
    return None
