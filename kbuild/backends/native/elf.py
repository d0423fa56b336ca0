"""Makes a shared library of an object file that needs no outside symbol, so that no linker is needed."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.backends.base import CompileError

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _DYNSYM = 1, 2, 3, 4, 5, 6, 11
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_X86_64 = 62
_PAGE = 1 << 16  # the largest that Linux uses on Arm


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


class ObjectFile:
    """An object file from LLVM, whose exported functions take new names.

    Kernels are compiled under fixed names, so a user's name never meets LLVM's rules for symbols.
    """

    def __init__(self, data: bytes, exports: Mapping[str, str]) -> None:
        self._data = data
        self._header = _HEADER.unpack_from(data)
        self._table_offset, count = self._header[6], self._header[12]
        table = data[self._table_offset : self._table_offset + count * _SECTION.size]
        self._sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
        self._symbol_table = next(section for section in self._sections if section.type == _SYMTAB)
        self._symbols = [_Symbol(*fields) for fields in _SYMBOL.iter_unpack(self._contents(self._symbol_table))]
        self._strings = self._contents(self._sections[self._symbol_table.link])
        self._exports: dict[int, bytes] = {}
        for position, symbol in enumerate(self._symbols[1:], 1):
            name = self._strings[symbol.name : self._strings.index(0, symbol.name)].decode()
            if not symbol.section:
                raise CompileError(f"the object needs the outside symbol {name!r}; this is a fault in kbuild")
            if name in exports:
                self._exports[position] = exports[name].encode() + b"\0"

    def _contents(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def relocatable(self) -> bytes:
        """The `.o`. A longer string table at its end takes the old one's place."""
        image, strings = bytearray(self._data), self._strings
        for position, name in self._exports.items():
            struct.pack_into("<I", image, self._symbol_table.offset + position * _SYMBOL.size, len(strings))
            strings += name
        moved = self._sections[self._symbol_table.link]._replace(offset=len(image), size=len(strings))
        _SECTION.pack_into(image, self._table_offset + self._symbol_table.link * _SECTION.size, *moved)
        return bytes(image + strings)

    def shared(self) -> bytes:
        """The `.so`: one segment of code, constants and symbols, and a writable one for the dynamic table."""
        image = bytearray(_HEADER.size + 4 * _SEGMENT.size)
        names = bytearray(1)
        sections = [_Section(0, 0, 0, 0, 0, 0, alignment=0)]

        def add(name: bytes, kind: int, flags: int, contents: bytes, alignment: int, **fields: int) -> _Section:
            offset = _append(image, contents, alignment)
            address = offset + _PAGE if flags & _WRITE else offset if flags else 0
            section = _Section(len(names), kind, flags, address, offset, len(contents), alignment=alignment, **fields)
            names.extend(name + b"\0")
            sections.append(section)
            return section

        addresses = {}
        for name, flags in ((b".text", _ALLOC | _EXECUTE), (b".rodata", _ALLOC)):
            merged, starts = bytearray(), {}
            for position, section in enumerate(self._sections):
                if section.type == _PROGBITS and section.flags & (_ALLOC | _EXECUTE) == flags:
                    starts[position] = _append(merged, self._contents(section), section.alignment)
            base = add(name, _PROGBITS, flags, bytes(merged or 1), 64).address
            addresses.update({position: base + start for position, start in starts.items()})
        self._relocate(image, addresses)

        strings, symbols = b"\0", bytes(_SYMBOL.size)
        for position, name in self._exports.items():
            symbol = self._symbols[position]
            address = addresses[symbol.section] + symbol.value
            symbols += _SYMBOL.pack(len(strings), symbol.info, 0, 1, address, symbol.size)
            strings += name
        count = len(self._exports)
        chain = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))  # a hash table of one bucket
        dynstr = add(b".dynstr", _STRTAB, _ALLOC, strings, 1)
        dynsym = add(b".dynsym", _DYNSYM, _ALLOC, symbols, 8, link=3, info=1, entry_size=_SYMBOL.size)
        table = add(b".hash", _HASH, _ALLOC, chain, 8, link=4, entry_size=4)
        code_size = len(image)
        entries = (_DT_HASH, table.address, _DT_STRTAB, dynstr.address, _DT_SYMTAB, dynsym.address)
        contents = struct.pack("<12Q", *entries, _DT_STRSZ, dynstr.size, _DT_SYMENT, _SYMBOL.size, 0, 0)
        dynamic = add(b".dynamic", _DYNAMIC, _ALLOC | _WRITE, contents, 8, link=3, entry_size=16)
        add(b".shstrtab", _STRTAB, 0, bytes(names) + b".shstrtab\0", 1)
        table_offset = _append(image, b"".join(_SECTION.pack(*section) for section in sections), 8)

        placed = (dynamic.offset, dynamic.address, dynamic.address, dynamic.size, dynamic.size)
        identity, machine = self._header[0], self._header[2]
        sizes = (_HEADER.size, _SEGMENT.size, 4, _SECTION.size, len(sections), len(sections) - 1)
        front = (
            _HEADER.pack(identity, 3, machine, 1, 0, _HEADER.size, table_offset, 0, *sizes)
            + _SEGMENT.pack(_PT_LOAD, 5, 0, 0, 0, code_size, code_size, _PAGE)
            + _SEGMENT.pack(_PT_LOAD, 6, *placed, _PAGE)
            + _SEGMENT.pack(_PT_DYNAMIC, 6, *placed, 8)
            + _SEGMENT.pack(_PT_GNU_STACK, 6, 0, 0, 0, 0, 0, 16)
        )
        image[: len(front)] = front
        return bytes(image)

    def _relocate(self, image: bytearray, addresses: Mapping[int, int]) -> None:
        patch = _patch_x86 if self._header[2] == _X86_64 else _patch_arm
        for section in self._sections:
            if section.type == _RELA and section.info in addresses:
                for offset, kind, position, addend in _RELOCATION.iter_unpack(self._contents(section)):
                    symbol, place = self._symbols[position], addresses[section.info] + offset
                    word = int.from_bytes(image[place : place + 4], "little")
                    patched = patch(kind, word, addresses[symbol.section] + symbol.value + addend, place)
                    if patched is None:
                        raise CompileError(f"the object has a relocation of type {kind}; this is a fault in kbuild")
                    struct.pack_into("<I", image, place, patched & 0xFFFFFFFF)


def _append(image: bytearray, contents: bytes, alignment: int) -> int:
    image.extend(bytes(-len(image) % max(1, alignment)))
    image.extend(contents)
    return len(image) - len(contents)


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
