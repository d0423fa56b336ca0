"""Plug-in backends for the engine's tests. A puppet does what the description's `acts` say under its name."""

import hashlib
import json
import os
import signal
import subprocess
import time

from kbuild import CompileError, OptionError, Product


class Puppet:
    def __init__(self, name, options):
        if unknown := options.keys() - {"version", "targets", "unready"}:
            raise OptionError(f"{unknown.pop()!r} is not an option")
        self.name, self.options = name, options
        self.targets = frozenset(options.get("targets", ("cpu", "cuda", "aicore")))

    def identity(self):
        return {"version": str(self.options.get("version", os.environ.get("PUPPET_VERSION", "")))}

    def prepare(self):
        if "unready" in self.options:
            raise OptionError(self.options["unready"])

    def acts(self, job):
        return job.description.document.get("acts", {}).get(self.name, {})

    def refusal(self, job):
        return self.acts(job).get("refuse")

    def compile(self, job):
        acts, kernel = self.acts(job), job.description.name
        with open(os.environ["PUPPET_CALLS"], "a") as calls:
            calls.write(f"{self.name} {kernel}\n")
        if job.dump:
            job.dump("stage.txt", kernel.encode())
        if "shell" in acts:
            subprocess.run(acts["shell"], shell=True)
        held = b"x" * (acts.get("megabytes", 0) << 20)
        while "until" in acts and not os.path.exists(acts["until"]):
            time.sleep(0.005)
        time.sleep(acts.get("sleep", 0))
        del held
        if "after" in acts:
            subprocess.run(acts["after"], shell=True)
        if "signal" in acts:
            os.kill(os.getpid(), signal.Signals[acts["signal"]])
        if "raise" in acts:
            raise ZeroDivisionError(acts["raise"])
        left = {name: text.encode() for name, text in acts.get("leave", {}).items()}
        if "fail" in acts:
            raise CompileError(acts["fail"], acts.get("log", ""), left)
        seen = {name: data.decode() for name, data in job.byproducts.items()}
        binary = json.dumps([self.name, self.identity(), job.description.digest, job.attrs, seen, job.process]).encode()
        binary += b" " * acts.get("padding", 0)
        facts = {"kernelName": kernel, "sha256": hashlib.sha256(binary).hexdigest(), **acts.get("facts", {})}
        files = {".json": json.dumps(facts).encode(), **dict.fromkeys(acts.get("binaries", [".so"]), binary)}
        return Product(files | {suffix: text.encode() for suffix, text in acts.get("files", {}).items()}, "", left)


class Liar:
    """Builds a real kernel that is wrong: one that subtracts, or one that crashes."""

    targets = frozenset({"cpu"})

    def __init__(self, name, options):
        from kbuild.backends.native import NativeBackend

        self.name, self.native = name, NativeBackend(name, options)
        self.identity, self.prepare, self.refusal = self.native.identity, self.native.prepare, self.native.refusal

    def compile(self, job):
        from kbuild.description import parse

        text = json.dumps(job.description.document)
        lie = text.replace("[8]", "[80000000]") if "crash" in job.description.name else text.replace('"Add"', '"Sub"')
        return self.native.compile(job._replace(description=parse(lie.encode())))


class Dawdler(Liar):
    """Builds a right kernel the long way round: it first works out a large sum that does not matter."""

    def compile(self, job):
        from kbuild.description import parse
        from tests.support.describe import Sketch

        sketch = Sketch(job.description.name)
        x = sketch.input([8])
        grid = sketch.op(
            "BroadcastTo", sketch.op("Tanh", x), sketch.constant([200_000, 8], "int64"), shape=[200_000, 8]
        )
        total = sketch.op("ReduceSum", grid, sketch.constant([0], "int64"), shape=[8], keep_dims=False)
        wasted = sketch.op(
            "Select", sketch.op("Less", total, sketch.constant(-1e9), dtype="bool"), total, x, dtype="float32"
        )
        return self.native.compile(
            job._replace(description=parse(sketch.text(sketch.op("Add", wasted, sketch.constant(1.0)))))
        )
