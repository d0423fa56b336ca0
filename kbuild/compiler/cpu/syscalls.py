"""Linux's system calls, for code that links to no C library."""

from kbuild.compiler.llvm.builder import Code, Value

# long call(a, b, c, d, e, f, number), in machine code because llvmlite can assemble only for the host.
_SYSTEM_CALL = {
    "x86_64": bytes.fromhex("4989ca 488b442408 0f05 c3"),  # mov r10, rcx; mov rax, [rsp + 8]; syscall; ret
    "aarch64": bytes.fromhex("e80306aa 010000d4 c0035fd6"),  # mov x8, x6; svc 0; ret
}
_NUMBERS = {
    "x86_64": {
        "mmap": 9,
        "munmap": 11,
        "madvise": 28,
        "sched_yield": 24,
        "write": 1,
        "exit_group": 231,
        "futex": 202,
        "getpid": 39,
        "openat": 257,
        "close": 3,
        "sched_setaffinity": 203,
        "sched_getaffinity": 204,
    },
    "aarch64": {
        "mmap": 222,
        "munmap": 215,
        "madvise": 233,
        "sched_yield": 124,
        "write": 64,
        "exit_group": 94,
        "futex": 98,
        "getpid": 172,
        "openat": 56,
        "close": 57,
        "sched_setaffinity": 122,
        "sched_getaffinity": 123,
    },
}
_READ_WRITE, _PRIVATE_ANONYMOUS, _HUGE_PAGES = 3, 0x22, 14
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # within one process
_HERE, _WRITE_NEW, _OWNER_ONLY = -100, 0o2000301, 0o600  # AT_FDCWD; O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC
_MOST_DIGITS = 20
_CORE_MASK_BYTES = 1024


def _system_call(code: Code, name: str, *arguments: Value | int) -> Value:
    numbered = [*arguments, *[0] * (6 - len(arguments)), _NUMBERS[code.target.arch][name]]
    routine = code.table(list(_SYSTEM_CALL[code.target.arch]), "i8")  # constants are linked among the code
    return code.invoke(routine.name, [x if isinstance(x, Value) else code.constant(x, "i64") for x in numbered], "i64")


def map_pages(size: Value) -> Value:
    """Null if there is no memory."""
    address = _system_call(size.code, "mmap", 0, size, _READ_WRITE, _PRIVATE_ANONYMOUS, -1)
    return (address < 0).select(0, address).convert("inttoptr", "ptr")


def unmap_pages(pointer: Value, size: Value) -> None:
    _system_call(size.code, "munmap", pointer, size)


def prefer_huge_pages(pointer: Value, size: Value) -> None:
    _system_call(size.code, "madvise", pointer, size, _HUGE_PAGES)


def yield_core(code: Code) -> None:
    _system_call(code, "sched_yield")


def process_id(code: Code) -> Value:
    return _system_call(code, "getpid")


def sleep_while(word: Value, seen: Value) -> None:
    """Until `wake`, unless the word's low half is no longer that of `seen`."""
    _system_call(word.code, "futex", word, _FUTEX_WAIT, seen & 0xFFFFFFFF)


def wake(word: Value, sleepers: Value) -> None:
    _system_call(word.code, "futex", word, _FUTEX_WAKE, sleepers)


def create_file(path: Value) -> Value:
    """A descriptor, or a negative number if the file exists or cannot be made."""
    return _system_call(path.code, "openat", _HERE, path, _WRITE_NEW, _OWNER_ONLY)


def write_all(descriptor: Value, pointer: Value, size: int) -> None:
    """Stops early if the disk is full."""
    code = descriptor.code

    def some(done: list[Value]) -> tuple[list[Value], Value]:
        written = _system_call(code, "write", descriptor, code.offset(pointer, done[0], "i8"), size - done[0])
        return [done[0] + written], (written > 0) & (done[0] + written < size)

    code.repeat([descriptor.like(0)], some)


def close_file(descriptor: Value) -> None:
    _system_call(descriptor.code, "close", descriptor)


def exit_with_failure(code: Code) -> None:
    _system_call(code, "exit_group", 1)


def print_error(code: Code, text: str) -> None:
    _system_call(code, "write", 2, code.table(list(text.encode()), "i8"), len(text.encode()))


def print_number(number: Value) -> None:
    """To standard error."""
    code, digits = number.code, number.code.stack(f"[{_MOST_DIGITS} x i8]")

    def last_digit(carried: list[Value]) -> tuple[list[Value], Value]:
        rest, place = carried[0].binary("udiv", 10), carried[1] - 1
        code.store(code.offset(digits, place, "i8"), (carried[0] - rest * 10 + ord("0")).convert("trunc", "i8"))
        return [rest, place], rest > 0

    _, first = code.repeat([number, number.like(_MOST_DIGITS)], last_digit)
    _system_call(code, "write", 2, code.offset(digits, first, "i8"), _MOST_DIGITS - first)


def print_text(text: Value) -> None:
    """To standard error, up to its NUL."""
    code = text.code

    def one_more(lengths: list[Value]) -> tuple[list[Value], Value]:
        return [lengths[0] + 1], ~code.load(code.offset(text, lengths[0], "i8"), "i8").equals(0)

    (length,) = code.repeat([code.constant(0, "i64")], one_more)
    _system_call(code, "write", 2, text, length - 1)


def follow_main_threads_cores(code: Code) -> None:
    """Lets the calling thread run wherever the process's main thread may."""
    mask = code.stack(f"[{_CORE_MASK_BYTES} x i8]")
    size = _system_call(code, "sched_getaffinity", process_id(code), _CORE_MASK_BYTES, mask)
    code.only_if(size > 0, lambda: _system_call(code, "sched_setaffinity", 0, size, mask))
