"""Times whole training steps: ours, stock Keras's and PyTorch's, each in a process, in turns."""

import dataclasses
import json
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from benchmarks.common.contender import REST_SECONDS
from benchmarks.common.jobs import PIPES
from benchmarks.common.memory import GIB
from benchmarks.gpu import machine
from benchmarks.gpu.part import Checks, FailedError, Figures, Settings
from benchmarks.gpu.timing.models import Timed, timed_models

OURS, STOCK, TORCH = "tf_sparse", "stock Keras", "PyTorch"
# Each column's arguments for on_keras.py.
KERAS_SIDES: dict[str, dict[str, Any]] = {
    OURS: {"tables": "fixed"},
    "without XLA": {"tables": "fixed", "jit_compile": False},
    "host table": {"tables": "fixed", "placement": "host"},
    "dynamic, on the card": {"tables": "dynamic", "placement": "auto"},
    "dynamic, on the host": {"tables": "dynamic"},
    STOCK: {"tables": "stock"},
}
# The contenders hold their tables at the same time. On a smaller card the tables have fewer rows.
FULL_SIZE_BYTES = 75 * GIB
TURN_MILLISECONDS, FEWEST_STEPS, MOST_STEPS = 200, 5, 100


class _Contenders:
    """Their processes serve one model after another, since starting one takes seconds."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.processes = settings, dict[str, subprocess.Popen[str]]()
        self.sides = dict(KERAS_SIDES)
        if settings.stand_in:  # where no side has XLA
            del self.sides["without XLA"]
        if settings.torch_python:
            self.sides[TORCH] = {}

    def _process(self, side: str) -> subprocess.Popen[str]:
        if side not in self.processes:
            on_torch = side == TORCH and self.settings.torch_python
            arguments = [side == TORCH, dataclasses.asdict(self.settings), self.sides[side]]
            command = ["-m", "benchmarks.gpu.timing.contender", json.dumps(arguments)]
            self.processes[side] = subprocess.Popen([on_torch or sys.executable, *command], **PIPES)
        return self.processes[side]

    def ask(self, sides: Collection[str], seconds: float, *request: Any) -> dict[str, float | str]:
        """Returns each side's milliseconds a step, or what went wrong. They work side by side."""
        end, answers = time.monotonic() + seconds, dict[str, float | str]()
        for side in sides:
            print(json.dumps(request), file=self._process(side).stdin, flush=True)
        for side in sides:
            output = self.processes[side].stdout
            assert output
            if select.select([output], [], [], max(0, end - time.monotonic()))[0]:
                answers[side] = json.loads(output.readline() or '"Its process crashed."')
            else:
                answers[side] = f"It gave no answer within {seconds:.0f} s."
            if isinstance(answers[side], str):
                self.processes.pop(side).kill()
        return answers


def _timed(contenders: _Contenders, model: Timed) -> Figures:
    """Fails if one of our sides does. A peer's failure is only reported."""
    settings, times = contenders.settings, dict[str, list[float]]()
    prepared = contenders.ask(
        contenders.sides, settings.patience, "prepare", FEWEST_STEPS, dataclasses.asdict(model)
    )
    problems = {side: answer for side, answer in prepared.items() if isinstance(answer, str)}
    for _ in range(settings.rounds):
        for side in [side for side in prepared if side not in problems]:
            fitting = TURN_MILLISECONDS / float(times.get(side, [prepared[side]])[-1])
            steps = FEWEST_STEPS if settings.stand_in else max(FEWEST_STEPS, int(fitting))
            time.sleep(REST_SECONDS)
            answer = contenders.ask([side], settings.patience / 4, "run", min(steps, MOST_STEPS))
            if isinstance(milliseconds := answer[side], str):
                problems[side] = milliseconds
            else:
                times.setdefault(side, []).append(milliseconds)
    medians = {side: statistics.median(times[side]) for side in times if side not in problems}
    figures = {"rows in all tables": f"{sum(model.rows):,}"}
    figures |= {side: f"{medians[side]:.2f}" if side in medians else "failed" for side in prepared}
    figures.setdefault(TORCH, "not installed")
    for peer in (STOCK, TORCH):
        if peer in medians and OURS in medians:
            figures[f"{peer} / {OURS}"] = f"{medians[peer] / medians[OURS]:.2f}x"
    if set(problems) - {STOCK, TORCH}:
        raise FailedError("\n\n".join(f"{s}: {text}" for s, text in problems.items()), figures)
    if problems:
        figures["remark"] = " ".join(f"{s}: {text[-300:]}" for s, text in problems.items())
    return figures


def checks(settings: Settings) -> Checks:
    contenders = _Contenders(settings)
    share = 1 if settings.stand_in else min(1, machine.find_card().memory / FULL_SIZE_BYTES)
    return {
        name: partial(_timed, contenders, m.tiny() if settings.stand_in else m.with_rows(share))
        for name, m in list(timed_models().items())[: 2 if settings.brief else None]
    }
