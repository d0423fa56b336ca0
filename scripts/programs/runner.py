"""Runs in MindSpore's Python: trains each program that it is given, and leaves what it found in the working folder."""

import importlib.util
import pickle
import signal
import sys
from pathlib import Path

_SECONDS = 120  # for a program, after which the process ends: MindSpore hangs on a few

for path in (Path(word) for word in sys.argv[1:] if word.endswith(".py")):
    signal.alarm(_SECONDS)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules["mindspore"].common.api._pynative_executor.clear_res()  # a gradient that failed is still open
    print("program", path.stem, file=sys.stderr, flush=True)
    try:
        steps = list(module.train())
    except Exception as error:  # it could not be set up
        steps = [{"error": type(error).__name__, "message": str(error)}]
    Path(f"{path.stem}.steps").write_bytes(pickle.dumps(steps))
