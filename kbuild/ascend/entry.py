"""Answers one call of the graph engine, which `custom.py` passes here as JSON on standard input."""

import json
import sys
from pathlib import Path
from typing import Any

from kbuild.ascend.inference import Inference
from kbuild.ascend.offers import offers
from kbuild.ascend.tensors import EngineError
from kbuild.description import DescriptionError, parse
from kbuild.errors import KbuildError

_BACKENDS = ("akg", "tbe")


def answer(call: dict[str, Any]) -> str:
    inference = Inference(parse(Path(call["info_path"]).read_bytes()), call["tensors"])
    if call["call"] == "op_select_format":
        return json.dumps(offers(inference))
    _build(inference.document(call["kernel_name"]), call["output"], call["python"])
    return ""


def _build(document: dict[str, Any], output: str, engine_python: str) -> None:
    from kbuild.engine.engine import Engine
    from kbuild.engine.request import Request, Text
    from kbuild.settings import load_settings

    settings = load_settings({"backend": _BACKENDS, "select": "first", "jobs": 1})
    options = {name: {"python": engine_python, **settings.backends.get(name, {})} for name in _BACKENDS}
    settings = settings._replace(target=None, backends={**settings.backends, **options})
    with Engine(settings) as engine:
        report = engine.build(Request([Text(json.dumps(document).encode(), "as the engine has it")], output))
    for kernel in report.failed:
        raise KbuildError(f"{kernel.name}: {kernel.error}" + (f"\nThe whole log is {kernel.log}" if kernel.log else ""))


def main() -> None:
    call = json.load(sys.stdin)
    try:
        print(answer(call))
    except (DescriptionError, EngineError, KbuildError) as error:
        sys.exit(f"{call['info_path']}: {error}")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
