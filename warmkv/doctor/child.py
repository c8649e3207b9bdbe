"""Runs checks in another process, so that one which crashes, hangs or spoils CUDA ends no other."""

import multiprocessing
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from warmkv.doctor.report import Check, Outcome, attempt

TIMEOUT_S = 1200.0  # for one check, which may have much to compile


class Child:
    """One process serves check after check, until one fails: a CUDA fault lasts as long as it."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, check: Check) -> Outcome:
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send(check)
            late = Outcome(False, f"It did not finish in {TIMEOUT_S:.0f} s.")
            outcome: Outcome = pipe.recv() if pipe.poll(TIMEOUT_S) else late
        except (EOFError, ConnectionError):
            process.join()
            status = process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            outcome = Outcome(False, f"Its process ended: {cause}.")
        if not outcome.passed:
            self.close()
        return outcome

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # neither CUDA nor threads survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends this one
    while True:
        try:
            check = pipe.recv()
        except EOFError:
            return
        pipe.send(attempt(check))
