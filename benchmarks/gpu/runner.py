"""Runs the parts in processes of their own, within the budget, and outlives their failures."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu_core import ROOT

from benchmarks.gpu.child import STARTING
from benchmarks.gpu.part import FAILED, NOT_RUN, PASSED, Part, Result, Settings

POLL_SECONDS = 0.05
# A process that is stuck in the driver may outlive even SIGKILL, and is then left behind.
DYING_SECONDS = 2
MOST_AT_ONCE = 8  # Each process takes about half a GiB of the card.
LOG_CHARACTERS = 3000
OUT_OF_TIME = "It did not fit in the time. See --minutes."
# Without the first, each process would reserve the whole card.
ENVIRONMENT = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "PYTHONFAULTHANDLER": "1"}


@dataclass(frozen=True)
class Stage:
    """Its parts run side by side. It gets its `share` of the time that earlier stages have left."""

    share: float
    parts: Sequence[Part]


class Runner:
    def __init__(self, settings: Settings, record: Callable[[Part, Result], None]) -> None:
        self.settings, self.record = settings, record
        self.interrupted = threading.Event()
        self._passed: dict[str, Future[bool]] = {}

    def run(self, stages: Sequence[Stage], deadline: float) -> None:
        """`deadline` is by `time.monotonic`. A part's need must come before it."""
        for number, stage in enumerate(stages):
            now, shares = time.monotonic(), sum(later.share for later in stages[number:])
            end = now + (deadline - now) * stage.share / shares
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)) as pool:
                for part in stage.parts:
                    self._passed[part.name] = pool.submit(self._run_part, part, end)
            for part in stage.parts:
                self._passed[part.name].result()

    def _why_to_stop(self, end: float) -> str:
        if self.interrupted.is_set():
            return "The command was interrupted."
        return OUT_OF_TIME if time.monotonic() > end else ""

    def _run_part(self, part: Part, end: float) -> bool:
        """Returns whether all its checks passed."""
        results: list[Result] = []
        waiting = [STARTING]

        def note(result: Result) -> None:
            results.append(result)
            self.record(part, result)

        reason = ""
        if part.needs and not self._passed[part.needs].result():
            reason = f'It needs the part "{part.needs}", which did not pass.'
        elif part.on_torch and not self.settings.torch_python:
            reason = "PyTorch is not installed. See --peers-python."
        while waiting and not (reason := reason or self._why_to_stop(end)):
            waiting = self._run_process(part, [r.check for r in results], waiting, end, note)
            if results and results[-1].check == STARTING:
                reason = "The part could not start."
        for check in waiting:
            note(Result(check, NOT_RUN, reason))
        return all(result.status == PASSED for result in results)

    def _run_process(
        self,
        part: Part,
        done: list[str],
        waiting: list[str],
        end: float,
        note: Callable[[Result], None],
    ) -> list[str]:
        """Notes the results of one process, and returns the checks that are still waiting."""
        python = self.settings.torch_python if part.on_torch else sys.executable
        patience = self.settings.patience * part.patience
        level = "3" if self.settings.stand_in else "2"  # The stand-in makes Grappler log errors.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            news, log = Path(folder, "news"), Path(folder, "log")
            news.touch()
            order = [part.function, dataclasses.asdict(self.settings), done, str(news)]
            with log.open("w") as output:
                process = subprocess.Popen(
                    [str(python), "-u", "-m", "benchmarks.gpu.child", json.dumps(order)],
                    cwd=ROOT,
                    env={
                        "TF_CPP_MIN_LOG_LEVEL": level,
                        **os.environ,
                        **ENVIRONMENT,
                        "TMPDIR": folder,
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )

            def fail(result: Result) -> None:
                tail = log.read_text(errors="replace")[-LOG_CHARACTERS:].strip()
                text = result.text + (f"\n\nThe end of its output:\n{tail}" if tail else "")
                note(dataclasses.replace(result, text=text))

            # `queue` begins with what the process is doing now.
            queue, read, since = [STARTING], 0, time.monotonic()
            try:
                while True:
                    status = process.poll()  # before reading, so that no last line is missed
                    for line in news.read_text().split("\n")[read:-1]:
                        item, read, since = json.loads(line), read + 1, time.monotonic()
                        if "planned" in item:
                            queue = waiting = item["planned"]
                            continue
                        result = Result(**item["result"])
                        (fail if result.status == FAILED else note)(result)
                        waiting = [check for check in waiting if check != queue[0]]
                        queue = queue[1:]
                        if result.status == FAILED:
                            return waiting
                    seconds = time.monotonic() - since
                    if not queue:
                        return waiting
                    if status is not None or seconds > patience:
                        fail(Result(queue[0], FAILED, _fate(status, patience), seconds=seconds))
                        return [check for check in waiting if check != queue[0]]
                    if reason := self._why_to_stop(end):
                        text = f"{reason} It was stopped after {seconds:.0f} s."
                        note(Result(queue[0], NOT_RUN, text, seconds=seconds))
                        return [check for check in waiting if check != queue[0]]
                    time.sleep(POLL_SECONDS)
            finally:
                _end(process)


def _fate(status: int | None, patience: float) -> str:
    if status is None:
        return f"It hung: there was no result within {patience:.0f} s."
    if status < 0:
        return f"Its process crashed: {signal.strsignal(-status)}."
    return f"Its process ended with status {status}."


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ends the process, and all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(DYING_SECONDS)
