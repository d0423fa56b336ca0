"""kbuild and MindSpore's own server, given the same messages."""

import subprocess

import pytest

from kbuild.framework.sample import sample_description
from tests.support.building import KBUILD
from tests.support.wire import HERE, START, Client, batch

GOOD = sample_description("cpu")
DATA = [b"AKG/DATA", GOOD, b"AKG/WAIT"]
# A last FINISH shows whether the server is still there.
ALIKE = {
    "two batches": [*batch(GOOD), *START, *DATA],
    "line ends of Windows": [message + b"\r" for message in (*START, *HERE)],
    "an empty line": [b""],
    "leaving inside a start": [b"AKG/START", b"16", b"FINISH"],
    "leaving inside a batch": [*START, b"AKG/DATA", GOOD, b""],
    "an unknown message": [b"HELLO"],
    "a message in small letters": [b"akg/start"],
    "a stray line in a batch": [*START, *HERE, b"AKG/DATA", b"AKG/START", *DATA],
    "a description after a space": [*START, b"AKG/DATA", b" " + GOOD],
    "a count that is no number": [b"AKG/START", b"many", b"300", b"CPU"],
    "a wait that is no whole number": [b"AKG/START", b"16", b"0.5", b"CPU"],
    "no processes": [b"AKG/START", b"0", b"300", b"GPU"],
}
# MindSpore's server dies in place of the reply to the last message. kbuild's replies from there on:
DIFFERENT = {
    "a kernel that fails": (batch(b'{"op": "nothing"}'), ["True", "ACK"]),
    "an empty batch": (batch(), ["True", "ACK"]),
    "no attributes": ([*START, *DATA], ["True", "ACK"]),
    "attributes that are not JSON": ([*START, b"AKG/ATTR", b"{", *DATA], ["True", "ACK"]),
    "a batch with no start": ([b"AKG/DATA", GOOD], ["ACK", "ACK"]),
    "bytes that are not UTF-8": ([*START, b"AKG/DATA", b"{\xff"], ["ACK", "ACK"]),
    "an unknown message that says AKG": ([b"AKG/WAIT"], ["ERR"]),
}
# Imports MindSpore once, and then runs its server in a fork for each line: a folder and two descriptors' paths.
FORKING_SERVER = """
import os, runpy, sys
from mindspore._extends.remote import kernel_build_server_akg as server
sys.path.append(os.path.dirname(sys.modules["mindspore"].__file__) + "/_akg")
import akg.ms
for line in sys.stdin:
    if not os.fork():
        messages, replies = line.split()
        sys.argv[1:] = str(os.open(messages, os.O_RDONLY)), str(os.open(replies, os.O_WRONLY))
        try:
            runpy.run_path(server.__file__, run_name="__main__")
        finally:
            os._exit(0)
    os.wait()
    print(flush=True)
"""


@pytest.fixture(scope="module")
def mindspore_replies(mindspore_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([mindspore_python, "-c", FORKING_SERVER], cwd=folder, **pipes) as server:

        def replies(messages):
            (folder / "messages").write_bytes(b"\n".join([*messages, b""]))
            (folder / "replies").write_bytes(b"")
            server.stdin.write(b"messages replies\n")
            server.stdin.flush()
            assert server.stdout.readline()
            return (folder / "replies").read_text().replace("[~]", "").split()

        yield replies


def kbuild_replies(project, messages):
    client = Client([*KBUILD, "serve"], cwd=project.root, env=project.env)
    replies = client.ask(messages)
    assert "Traceback" not in client.leave()
    return replies


@pytest.mark.parametrize("name", ALIKE)
@pytest.mark.thorough(name="two batches")
def test_the_replies_are_the_same(project, mindspore_replies, name):
    messages = [*ALIKE[name], b"FINISH"]
    expected = mindspore_replies(messages)
    assert expected and kbuild_replies(project, messages) == expected


@pytest.mark.parametrize("name", DIFFERENT)
def test_kbuild_answers_where_mindspores_server_dies(project, mindspore_replies, name):
    messages, rest = DIFFERENT[name]
    before = ["ACK"] * (len(messages) - 1)
    theirs = mindspore_replies([*messages, b"FINISH"])
    assert theirs == before[: len(theirs)]
    assert kbuild_replies(project, [*messages, b"FINISH"]) == before + rest
