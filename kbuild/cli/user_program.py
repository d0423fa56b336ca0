"""Runs the user's program, and passes signals on to it."""

import ctypes
import os
import signal
import subprocess
import sys

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_KERNEL = 0x80  # a signal's si_code
_PR_SET_PDEATHSIG = 1


def run_program(command: list[str], variables: dict[str, str]) -> int:
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask, library = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), ctypes.CDLL(None)

    def in_program() -> None:
        library.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    program = subprocess.Popen(command, env=os.environ | variables, close_fds=False, preexec_fn=in_program)
    while (code := program.poll()) is None:
        received = signal.sigwaitinfo(awaited)
        # A terminal sends its keys' signals to the program too.
        typed = received.si_code == _FROM_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if received.si_signo != signal.SIGCHLD and not typed:
            program.send_signal(received.si_signo)
    if code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        print(f"kbuild: the program was ended by {name} ({signal.strsignal(-code)})", file=sys.stderr)
    return code if code >= 0 else 128 - code
