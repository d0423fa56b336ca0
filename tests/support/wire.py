"""Plays the framework's part of the wire protocol."""

import json
import os
import subprocess

START = [b"AKG/START", b"16", b"300", b"default"]
HERE = [b"AKG/ATTR", b'{"compile_cache":"./"}']


def batch(*descriptions, wait=300, processes=16, **attrs):
    start = [b"AKG/START", b"%d" % processes, b"%d" % wait, b"default"]
    settings = json.dumps({"compile_cache": "./", **attrs}).encode()
    return [*start, b"AKG/ATTR", settings, b"AKG/DATA", *descriptions, b"AKG/WAIT"]


class Client:
    """Starts `command FDIN FDOUT`, as MindSpore does."""

    def __init__(self, command, **options):
        (theirs_in, messages), (replies, theirs_out) = os.pipe(), os.pipe()
        theirs = (theirs_in, theirs_out)
        options = {"stderr": subprocess.PIPE, "text": True, **options}
        self.process = subprocess.Popen([*command, *map(str, theirs)], pass_fds=theirs, **options)
        for descriptor in theirs:
            os.close(descriptor)
        self.messages, self.replies = open(messages, "wb", buffering=0), open(replies, "rb")  # noqa: SIM115

    def send(self, message):
        self.messages.write(message + b"\n")

    def reply(self):
        """None at end of file."""
        line = self.replies.readline().decode()
        assert not line or (line.startswith("[~]") and line.endswith("\n"))
        return line[3:-1] or None

    def ask(self, messages):
        """The replies, up to the first that does not come."""
        replies = []
        for message in messages:
            try:
                self.send(message)
            except BrokenPipeError:
                break
            if (reply := self.reply()) is None:
                break
            replies.append(reply)
        return replies

    def start_batch(self, messages):
        """Does not wait for the last reply."""
        assert set(self.ask(messages[:-1])) == {"ACK"}
        self.send(messages[-1])

    def build(self, *descriptions, **attrs):
        self.start_batch(batch(*descriptions, **attrs))
        assert self.reply() == "True"

    def leave(self):
        """Gives what the server printed."""
        self.messages.close()
        printed = self.process.communicate(timeout=60)[1]
        self.replies.close()
        return printed
