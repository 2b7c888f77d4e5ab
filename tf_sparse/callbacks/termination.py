"""Turns a SIGTERM to any worker into a decision that all make after the same step."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn

from tf_sparse.cluster.processes import Processes
from tf_sparse.compat import call_stack

# Workers compare notes about this often. To do so at every step would slow short steps down.
_SECONDS_BETWEEN_POLLS = 1.0
_EXIT_STATUS = 128 + signal.SIGTERM


class TerminationWatch:
    """Catches SIGTERM during one `fit`, from `begin` until `end`."""

    def __init__(self) -> None:
        self._processes = Processes()
        self._received = False
        self._previous: Any = None  # the handler before ours, while ours is installed
        self._steps = self._steps_between_polls = 0
        self._last_poll = 0.0
        self._pid = 0
        self._fit: object = None

    def begin(self, processes: Processes) -> None:
        self.end()  # of a `fit` that failed
        self._processes, self._received = processes, False
        self._steps, self._steps_between_polls, self._last_poll = 0, 1, time.monotonic()
        if threading.current_thread() is threading.main_thread():  # Python allows it only there
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
            self._pid, self._fit = os.getpid(), next(iter(call_stack.running_fits()), None)

    def end(self) -> None:
        if self._previous is not None and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        self._previous = self._fit = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Notes a SIGTERM during the `fit`, and hands any other on to the earlier handler."""
        if os.getpid() == self._pid and self._fit in call_stack.running_fits():
            self._received = True
        else:  # this is a forked child, or that `fit` has raised and so never called `end`
            signal.signal(number, self._previous or signal.SIG_DFL)
            signal.raise_signal(number)

    def is_asked_for(self, now: bool = False) -> bool:
        """Whether any worker has had SIGTERM. All call this after each step, and all agree.

        They compare notes only every so many steps, or when asked to do it `now`.
        """
        if self._processes.count == 1:
            return self._received
        self._steps += 1
        if self._steps < self._steps_between_polls and not now:
            return False
        rate = self._steps / (time.monotonic() - self._last_poll)
        wanted = min(int(rate * _SECONDS_BETWEEN_POLLS), 2 * self._steps_between_polls)
        notes = self._processes.integers([int(self._received), max(wanted, 1)])
        self._steps_between_polls = min(steps for _, steps in notes)
        self._steps, self._last_poll = 0, time.monotonic()
        return any(received for received, _ in notes)

    def exit(self) -> NoReturn:
        """Ends the process with SIGTERM's status, after running the program's handler, if any."""
        previous = self._previous
        self.end()
        if self._received and callable(previous):
            previous(signal.SIGTERM, None)
        raise SystemExit(_EXIT_STATUS)
