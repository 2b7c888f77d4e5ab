"""One contender's process, and the handle through which a benchmark gives it turns."""

import gc
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workloads import BATCHES, WORKLOADS

# A turn ends after this long, or after one step on each batch.
TURN_SECONDS = 0.5


class Contender:
    """`name` is "module.function"; the function returns a callable that does one step."""

    def __init__(self, python: str, name: str) -> None:
        self.name = name
        # DeepSpeed compiles its op with the `ninja` beside the interpreter.
        environment = {
            **os.environ,
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self._process = subprocess.Popen(
            [python, __file__, name],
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


def turn(step: Callable[[int], None], first: int) -> list[float]:
    """Milliseconds of consecutive steps."""
    times: list[float] = []
    while len(times) < BATCHES and sum(times) < 1000 * TURN_SECONDS:
        start = time.perf_counter()
        step((first + len(times)) % BATCHES)
        times.append(1000 * (time.perf_counter() - start))
    return times


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    module, function = name.split(".")
    create = getattr(importlib.import_module(module), function)
    steps = 0
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        times = []
        if command == "prepare":
            step = create(arguments[0], WORKLOADS[arguments[1]])
            step(0)
            turn(step, 0)
        elif command == "turn":
            times = turn(step, steps)
            steps += len(times)
        else:
            del step
            gc.collect()
        print(json.dumps(times), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
