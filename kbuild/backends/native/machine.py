"""Turns LLVM IR into an object file."""

import functools
from typing import Any

import llvmlite.binding as llvm

from kbuild.backends.native.target import Target


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.overrides, opt=2, reloc="pic", codemodel="small"
    )


def prepare(target: Target) -> None:
    _machine(target)


def object_code(ir: str, target: Target) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        code: bytes = _machine(target).emit_object(module)
        return code


def assembly(ir: str, target: Target) -> str:
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        text: str = _machine(target).emit_assembly(module)
        return text
