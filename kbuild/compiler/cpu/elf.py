"""Wraps finished code, which refers to nothing outside itself, as an object file or a shared library."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")
_SEGMENT = struct.Struct("<IIQQQQQQ")

MACHINES = {"x86_64": 62, "aarch64": 183}
PROGBITS, SYMTAB, _STRTAB, RELA, _HASH, _DYNAMIC, _DYNSYM = 1, 2, 3, 4, 5, 6, 11
_WRITE, ALLOC, _EXECUTE = 1, 2, 4
GLOBAL_FUNCTION, _GLOBAL_DATA = 0x12, 0x11
_ADDRESS_OF_SYMBOL = {"x86_64": 6, "aarch64": 1025}  # the relocation GLOB_DAT
_RELOCATABLE, _SHARED = 1, 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_RELAENT, _DT_STRSZ, _DT_SYMENT = range(4, 12)
_PAGE = 1 << 16  # the largest that Linux uses on Arm
_CODE_ALIGNMENTS = {"x86_64": 64, "aarch64": 4096}  # Arm code finds its constants by 4 KiB page


class Section(NamedTuple):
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


class SharedData(NamedTuple):
    """Zeroed bytes that a library exports. Its code gets those of the first global library that has the same name."""

    name: str
    size: int
    reference: int  # where the code has a word for the distance from there to the data's address; 0 in an object file


class Image(NamedTuple):
    arch: str
    code: bytes
    exports: Mapping[str, range]  # where in the code each function is
    data: Sequence[SharedData] = ()


def append(data: bytearray, contents: bytes, alignment: int) -> int:
    data.extend(bytes(-len(data) % max(1, alignment)))
    data.extend(contents)
    return len(data) - len(contents)


class _File:
    """Its sections 1, 2 and 3 are the code, the symbols' names and the symbols."""

    def __init__(self, image: Image, kind: int, segments: int) -> None:
        self._arch, self._kind = image.arch, kind
        self.data = bytearray(HEADER.size + segments * _SEGMENT.size)
        self._names = bytearray(1)
        self._sections = [Section(0, 0, 0, 0, 0, 0, alignment=0)]
        self.text = text = self.add(b".text", PROGBITS, ALLOC | _EXECUTE, image.code, _CODE_ALIGNMENTS[image.arch])
        strings, symbols = b"\0", bytes(SYMBOL.size)
        for name, place in image.exports.items():
            symbols += SYMBOL.pack(len(strings), GLOBAL_FUNCTION, 0, 1, text.address + place.start, len(place))
            strings += name.encode() + b"\0"
        shared = kind == _SHARED
        for data in image.data if shared else ():  # `shared_library` fills these in, once it knows the addresses
            symbols += SYMBOL.pack(len(strings), 0, 0, 0, 0, 0)
            strings += data.name.encode() + b"\0"
        self.strings = self.add(b".dynstr" if shared else b".strtab", _STRTAB, ALLOC * shared, strings, 1)
        table = (b".dynsym", _DYNSYM, ALLOC) if shared else (b".symtab", SYMTAB, 0)
        self.symbols = self.add(*table, symbols, 8, link=2, info=1, entry_size=SYMBOL.size)

    def add(self, name: bytes, kind: int, flags: int, contents: bytes, alignment: int, **fields: int) -> Section:
        offset = append(self.data, contents, alignment)
        address = 0 if self._kind == _RELOCATABLE or not flags else offset + _PAGE if flags & _WRITE else offset
        section = Section(len(self._names), kind, flags, address, offset, len(contents), alignment=alignment, **fields)
        self._names.extend(name + b"\0")
        self._sections.append(section)
        return section

    @property
    def last_section(self) -> int:
        return len(self._sections) - 1

    def finish(self, *segments: bytes) -> bytes:
        self.add(b".shstrtab", _STRTAB, 0, bytes(self._names) + b".shstrtab\0", 1)
        table = append(self.data, b"".join(SECTION.pack(*section) for section in self._sections), 8)
        identity = (b"\x7fELF\x02\x01\x01", self._kind, MACHINES[self._arch], 1)  # 64 bits, little-endian, version 1
        segment_table, segment_size = (HEADER.size, _SEGMENT.size) if segments else (0, 0)
        sizes = (HEADER.size, segment_size, len(segments), SECTION.size, len(self._sections), len(self._sections) - 1)
        front = HEADER.pack(*identity, 0, segment_table, table, 0, *sizes) + b"".join(segments)
        self.data[: len(front)] = front
        return bytes(self.data)


def object_file(image: Image) -> bytes:
    file = _File(image, _RELOCATABLE, 0)
    file.add(b".note.GNU-stack", PROGBITS, 0, b"", 1)  # or a linker would make the stack executable
    return file.finish()


def shared_library(image: Image) -> bytes:
    """One segment of code and symbols, and a writable one for the dynamic table and the data."""
    file, count = _File(image, _SHARED, 4), len(image.exports) + len(image.data)
    one_bucket = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))
    table = file.add(b".hash", _HASH, ALLOC, one_bucket, 8, link=3, entry_size=4)
    tags = [_DT_HASH, table.address, _DT_STRTAB, file.strings.address, _DT_SYMTAB, file.symbols.address]
    tags += [_DT_STRSZ, file.strings.size, _DT_SYMENT, SYMBOL.size]
    if image.data:
        blank = bytes(RELOCATION.size * len(image.data))
        relocation = file.add(b".rela.dyn", RELA, ALLOC, blank, 8, link=3, entry_size=RELOCATION.size)
        tags += [_DT_RELA, relocation.address, _DT_RELASZ, relocation.size, _DT_RELAENT, RELOCATION.size]
    code_size = len(file.data)
    entries = struct.pack(f"<{len(tags) + 2}Q", *tags, 0, 0)
    dynamic = file.add(b".dynamic", _DYNAMIC, ALLOC | _WRITE, entries, 8, link=2, entry_size=16)
    for number, data in enumerate(image.data):
        entry, symbol = relocation.offset + number * RELOCATION.size, 1 + len(image.exports) + number
        _add_data(file, data, entry, _ADDRESS_OF_SYMBOL[image.arch], symbol)
    placed, written = (dynamic.offset, dynamic.address, dynamic.address), len(file.data) - dynamic.offset
    return file.finish(
        _SEGMENT.pack(_PT_LOAD, 5, 0, 0, 0, code_size, code_size, _PAGE),
        _SEGMENT.pack(_PT_LOAD, 6, *placed, written, written, _PAGE),
        _SEGMENT.pack(_PT_DYNAMIC, 6, *placed, dynamic.size, dynamic.size, 8),
        _SEGMENT.pack(_PT_GNU_STACK, 6, 0, 0, 0, 0, 0, 16),
    )


def _add_data(file: _File, data: SharedData, relocation: int, kind: int, symbol: int) -> None:
    """The section holds the data's address, which the loader writes, and then the data."""
    section = file.add(b".data", PROGBITS, ALLOC | _WRITE, bytes(8 + data.size), 8)
    RELOCATION.pack_into(file.data, relocation, section.address, kind, symbol, 0)
    place = file.symbols.offset + symbol * SYMBOL.size
    name = SYMBOL.unpack_from(file.data, place)[0]
    SYMBOL.pack_into(file.data, place, name, _GLOBAL_DATA, 0, file.last_section, section.address + 8, data.size)
    struct.pack_into(
        "<q", file.data, file.text.offset + data.reference, section.address - file.text.address - data.reference
    )
