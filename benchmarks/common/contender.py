"""One contender's process, and the handle through which a benchmark gives it turns."""

import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.common import memory
from benchmarks.common.workloads import BATCHES, SEARCHES, TABLE_SETS, WORKLOADS
from benchmarks.fit.models import MODELS

# A turn ends after this long, or after one step on each batch.
TURN_SECONDS = 0.5
# Thread pools spin for a while after their work, and would steal from the next contender.
REST_SECONDS = 0.05


class Contender:
    """`name` is "folder.module.function"; the function returns a callable that does one step."""

    def __init__(self, python: str, name: str) -> None:
        self.name = name
        # DeepSpeed compiles its op with the `ninja` beside the interpreter.
        environment = {
            **os.environ,
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.common.contender", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def ask(self, *request: str) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} ended with status {self._process.wait()}.")
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


def turn(step: Callable[[int], None], first: int, most: int = BATCHES) -> list[float]:
    """Milliseconds of consecutive steps."""
    times: list[float] = []
    while len(times) < most and sum(times) < 1000 * TURN_SECONDS:
        start = time.perf_counter()
        step((first + len(times)) % BATCHES)
        times.append(1000 * (time.perf_counter() - start))
    return times


def in_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Each prepared contender's median step. Releases them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(REST_SECONDS)
            times[name] += contender.ask("turn")
    for contender in contenders.values():
        contender.ask("release")
    return {name: statistics.median(samples) for name, samples in times.items()}


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    module, function = name.rsplit(".", 1)
    create = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    steps = added = 0
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        answer: Any = None
        if command == "prepare":
            step = create(arguments[0], (WORKLOADS | TABLE_SETS | MODELS | SEARCHES)[arguments[1]])
            memory.reset_peak()
            before = memory.resident()
            answer = turn(step, 0, 1)  # the first call, which traces
            turn(step, 0)
            added = memory.peak() - before
        elif command == "turn":
            answer = turn(step, steps)
            steps += len(answer)
        elif command == "memory":  # the bytes that the first steps added at their peak
            answer = added
        else:
            del step
            gc.collect()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
