"""Speed and memory of `fit` on two parameter servers and two workers, all on this machine."""

import argparse
import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import private_network

from benchmarks.common import jobs, memory
from benchmarks.servers import relay

BATCH, STEPS, ZIPF_ROWS = 2048, 60, 4_000_000
DISTANT_STEPS = 160
Tasks = dict[tuple[str, int], Any]


@contextlib.contextmanager
def job(python: str, kind: str, rows: int, hidden: int) -> Iterator[Tasks]:
    """Starts a cluster, and yields its tasks after one turn to warm up."""
    command = [python, "-m", "benchmarks.servers.job", kind, rows, hidden, BATCH, STEPS]
    with jobs.Cluster(chief=1, ps=2, worker=2) as cluster:
        tasks = {task: cluster.start(*task, command, **jobs.PIPES) for task in cluster.tasks}
        turn(tasks)
        yield tasks


def turn(tasks: Tasks) -> float:
    """Runs one turn, and returns its examples a second."""
    return STEPS * BATCH / jobs.ask([tasks["chief", 0]])[0]


def speed(pythons: dict[str, str], hidden: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        started = {
            kind: stack.enter_context(job(python, kind, ZIPF_ROWS, hidden))
            for kind, python in pythons.items()
        }
        turns = [[turn(tasks) for tasks in started.values()] for _ in range(rounds)]
    for kind, rates in zip(started, zip(*turns, strict=True), strict=True):
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"| {hidden} | {kind} | {statistics.median(rates):,.0f} | {spread} |", flush=True)


@contextlib.contextmanager
def distant_job(kind: str, workers: int, delay: float) -> Iterator[Tasks]:
    """Starts a job over slow links, with steps so small that the delay is its only limit."""
    command = [sys.executable, "-m", "benchmarks.servers.job", kind, 100_000, 0, 8, DISTANT_STEPS]
    with jobs.Cluster(chief=1, ps=2, worker=workers) as cluster, contextlib.ExitStack() as stack:
        tasks = {task: cluster.start(*task, command, **jobs.PIPES) for task in cluster.tasks[1:]}
        for name in ("ps", "worker"):  # all tasks learn each other's addresses from the chief
            cluster.jobs[name] = stack.enter_context(relay.delayed(cluster.jobs[name], delay))
        tasks["chief", 0] = cluster.start("chief", 0, command, **jobs.PIPES)
        turn(tasks)
        yield tasks


def scaling(kind: str, milliseconds: float, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(distant_job(kind, n, milliseconds / 1000)) for n in (1, 4)]
        turns = [[jobs.ask([tasks["chief", 0]])[0] for tasks in started] for _ in range(rounds)]
    one, four = (DISTANT_STEPS / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    print(f"| {milliseconds:g} | {kind} | {one:.1f} | {four:.1f} | {four / one:.2f}x |", flush=True)


def peaks(rows: int) -> None:
    with job(sys.executable, "asynchronous", rows, 0) as tasks:
        turn(tasks)
        most = [
            max(memory.peak(process.pid) for (role, _), process in tasks.items() if role == name)
            for name in ("worker", "chief", "ps")
        ]
    print(f"| {rows:,} | {' | '.join(f'{size / 2**20:,.0f}' for size in most)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tf-keras-python", help="an interpreter with tf-keras installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hidden", type=int, nargs="*", default=[0, 256], help="units, if any")
    parser.add_argument("--memory-rows", type=int, nargs="*", default=[1_000_000, 16_000_000])
    parser.add_argument("--delays", type=float, nargs="*", default=[5], help="one way, in ms")
    arguments = parser.parse_args()
    private_network.enter()
    pythons = dict.fromkeys(("asynchronous", "synchronous"), sys.executable)
    if arguments.tf_keras_python:
        pythons["tf-keras"] = arguments.tf_keras_python
    print("| hidden units | job | examples a second | over the turns |\n|" + " --- |" * 4)
    for hidden in arguments.hidden:
        speed(pythons, hidden, arguments.rounds)
    print("\n| delay | pushes | updates a second, 1 worker | 4 | ratio |\n|" + " --- |" * 5)
    for delay, kind in itertools.product(arguments.delays, ("asynchronous", "in turn")):
        scaling(kind, delay, arguments.rounds)
    print("\n| rows | peak MiB of a worker | of the chief | of a server |\n|" + " --- |" * 4)
    for rows in arguments.memory_rows:
        peaks(rows)


if __name__ == "__main__":
    main()
