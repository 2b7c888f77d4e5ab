"""Lets a task of a benchmark's cluster answer requests. Import it before anything that prints."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def answer(value: Any) -> None:
    print(json.dumps(value), file=_ANSWERS, flush=True)


def requests() -> Iterator[list[Any]]:
    return map(json.loads, sys.stdin)


def keep_to_one_core(index: int) -> None:
    """TensorFlow sizes its pools by this, so it must come before the first op."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[index % len(cores)]})


def bytes_sent(interface: str) -> int:
    """By the kernel's count, with all headers."""
    lines = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return next(int(counts.split()[8]) for name, counts in lines if name.strip() == interface)


def marker(interface: str) -> tuple[Callable[..., None], list[tuple[float, int]]]:
    """A batch callback, and the list in which it notes the time and the bytes after each step."""
    marks: list[tuple[float, int]] = []

    def mark(batch: int, logs: Any) -> None:
        float(logs["loss"])  # the step is over
        marks.append((time.perf_counter(), bytes_sent(interface)))

    return mark, marks
