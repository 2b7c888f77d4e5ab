"""Speed and memory of `fit` on two parameter servers and two workers, all on this machine."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.common import jobs, memory

BATCH, STEPS, ZIPF_ROWS = 2048, 60, 4_000_000
Tasks = dict[tuple[str, int], Any]


@contextlib.contextmanager
def job(python: str, kind: str, rows: int, hidden: int) -> Iterator[Tasks]:
    """It has had one turn to warm up."""
    command = [python, "-m", "benchmarks.servers.job", kind, rows, hidden, BATCH, STEPS]
    with jobs.Cluster(chief=1, ps=2, worker=2) as cluster:
        tasks = {task: cluster.start(*task, command, **jobs.PIPES) for task in cluster.tasks}
        turn(tasks)
        yield tasks


def turn(tasks: Tasks) -> float:
    """Examples a second."""
    return STEPS * BATCH / jobs.ask([tasks["chief", 0]])[0]


def speed(pythons: dict[str, str], hidden: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        started = {
            kind: stack.enter_context(job(python, kind, ZIPF_ROWS, hidden))
            for kind, python in pythons.items()
        }
        turns = [[turn(tasks) for tasks in started.values()] for _ in range(rounds)]
    for kind, own in zip(started, zip(*turns, strict=True), strict=True):
        spread = f"{min(own):,.0f} to {max(own):,.0f}"
        print(f"| {hidden} | {kind} | {statistics.median(own):,.0f} | {spread} |", flush=True)


def peaks(rows: int) -> None:
    with job(sys.executable, "asynchronous", rows, 0) as tasks:
        turn(tasks)
        most = [
            max(memory.peak(process.pid) for (own, _), process in tasks.items() if own == name)
            for name in ("worker", "chief", "ps")
        ]
    print(f"| {rows:,} | {' | '.join(f'{size / 2**20:,.0f}' for size in most)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tf-keras-python", help="an interpreter with tf-keras installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hidden", type=int, nargs="*", default=[0, 256], help="units, if any")
    parser.add_argument("--memory-rows", type=int, nargs="*", default=[1_000_000, 16_000_000])
    arguments = parser.parse_args()
    pythons = dict.fromkeys(("asynchronous", "synchronous"), sys.executable)
    if arguments.tf_keras_python:
        pythons["tf-keras"] = arguments.tf_keras_python
    print("| hidden units | job | examples a second | over the turns |\n|" + " --- |" * 4)
    for hidden in arguments.hidden:
        speed(pythons, hidden, arguments.rounds)
    print("\n| rows | peak MiB of a worker | of the chief | of a server |\n|" + " --- |" * 4)
    for rows in arguments.memory_rows:
        peaks(rows)


if __name__ == "__main__":
    main()
