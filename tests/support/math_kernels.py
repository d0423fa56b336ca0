"""Builds one math function into a loop over arrays, and runs it here or under qemu."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from kbuild.compiler.cpu import elf, link, target
from kbuild.compiler.llvm import builder, codegen
from kbuild.compiler.llvm.math import FAST_FUNCTIONS, FUNCTIONS
from tests.support.arm import arm_program, can_emulate

DTYPES = {"float": np.float32, "double": np.float64}
BINARY = ("Pow", "Mod", "Atan2")
MOST_LANES = 32
HOST = target.host()
# Usage: driver LIBRARY COUNT ITEM_SIZE, with two arrays on standard input and the result on standard output.
ARM_DRIVER = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    void (*apply)(long, char *, char *, char *) = dlsym(library, "apply");
    long count = atol(argv[2]), bytes = count * atol(argv[3]);
    char *data = malloc(3 * bytes);
    if (fread(data, bytes, 2, stdin) != 2) return 1;
    apply(count, data + 2 * bytes, data, data + bytes);
    return fwrite(data + 2 * bytes, bytes, 1, stdout) != 1;
}
"""


def arity(name):
    return 2 if name in BINARY else 1


def full_lanes(cpu, element):
    return cpu.vector_bytes * 8 // builder.bits_of(element)


def can_run(cpu):
    if cpu.arch == HOST.arch:
        return set(cpu.features) <= set(HOST.features)
    return cpu.arch == "aarch64" and can_emulate()


def loop_text(function, operands, element, cpu, lanes):
    """IR for `apply(count, out, a, b)`, where `count` is a positive multiple of `lanes`."""
    code = builder.Code(cpu)
    out, *inputs = (builder.Value(code, name, "ptr") for name in ("%out", "%a", "%b"))

    def step(carried):
        (index,) = carried
        values = [code.load(code.offset(pointer, index, element), element, lanes) for pointer in inputs[:operands]]
        code.store(code.offset(out, index, element), function(*values))
        index += lanes
        return [index], index < builder.Value(code, "%count", "i64")

    header = "void @apply(i64 %count, ptr %out, ptr %a, ptr %b)"
    code.function(header, lambda: code.repeat([code.constant(0, "i64")], step))
    return code.text()


def library(text, cpu):
    linked = link.link(codegen.object_code(text, cpu))
    return elf.shared_library(elf.Image(cpu.arch, linked.code, linked.functions))


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="kbuild-math-")


@functools.cache
def _arm_driver():
    return arm_program(ARM_DRIVER, Path(_scratch().name) / "driver")


class Kernel:
    def __init__(self, text, cpu):
        self.cpu = cpu
        with tempfile.NamedTemporaryFile(dir=_scratch().name, suffix=".so", delete=False) as file:
            file.write(library(text, cpu))
        self.path = file.name

    @functools.cached_property
    def apply(self):
        function = ctypes.CDLL(self.path).apply
        function.argtypes, function.restype = [ctypes.c_int64, *[ctypes.c_void_p] * 3], None
        return function

    def __call__(self, *operands):
        count = len(operands[0])
        padded = count + -count % MOST_LANES
        a, b = (np.resize(operand, padded) for operand in (operands[0], operands[-1]))
        if self.cpu.arch != HOST.arch:
            command = [*_arm_driver(), self.path, str(padded), str(a.itemsize)]
            return np.frombuffer(subprocess.check_output(command, input=a.tobytes() + b.tobytes()), a.dtype)[:count]
        out = np.empty_like(a)
        self.apply(padded, out.ctypes.data, a.ctypes.data, b.ctypes.data)
        return out[:count]


@functools.cache
def kernel(name, element, cpu=HOST, lanes=None):
    function = (FAST_FUNCTIONS if cpu.fast_math else FUNCTIONS)[name]
    return Kernel(loop_text(function, arity(name), element, cpu, lanes or full_lanes(cpu, element)), cpu)
