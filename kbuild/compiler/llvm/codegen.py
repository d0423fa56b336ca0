"""Turns LLVM IR into an object file."""

import functools
from typing import Any

import llvmlite.binding as llvm

from kbuild.compiler.llvm.target import Target

# Passes that take a third of the time, and find next to nothing in code that schedules have already shaped.
_NEEDLESS_PASSES = (
    "lsr cgp constant-hoisting machine-sink postra-machine-sink early-taildup tail-duplicate partial-libcall-inlining "
    "mergeicmps replace-with-vec-lib ssc postra-machine-licm early-ifcvt post-ra x86-lea-opt"
)
_OPTIONS = ("-enable-shrink-wrap=false", "-x86-machine-combiner=false", "-x86-cmov-converter=false")


@functools.cache
def _set_up() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in (*(f"-disable-{name}" for name in _NEEDLESS_PASSES.split()), *_OPTIONS):
        llvm.set_option("kbuild", option)


def new_machine(target: Target) -> Any:
    _set_up()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.overrides,
        opt=2,
        reloc="default" if target.arch == "nvptx64" else "pic",
        codemodel="small",
    )


_machine = functools.cache(new_machine)


def object_code(ir: str, target: Target) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        code: bytes = _machine(target).emit_object(module)
        return code


def assembly(ir: str, target: Target) -> str:
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        text: str = _machine(target).emit_assembly(module)
        return text
