"""Speed, traffic and memory of `fit` across one-core workers on this machine."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import private_network

from benchmarks.common import jobs
from benchmarks.common.memory import GIB

BATCH, ZIPF_ROWS, LARGE_ROWS = 2048, 4_000_000, 2 * GIB // (4 * 64)


class Job:
    def __init__(self, processes: list[Any]) -> None:
        self.processes = processes
        self.bare, self.built = jobs.answers(processes), jobs.answers(processes)

    def ask(self, *request: str) -> list[Any]:
        return jobs.ask(self.processes, *request)


@contextlib.contextmanager
def job(python: str, kind: str, rows: int, workers: int) -> Iterator[Job]:
    commands = [
        [python, "-m", "benchmarks.workers.job", kind, rows, index, workers]
        for index in range(workers)
    ]
    with jobs.started(commands, **jobs.PIPES) as processes:
        yield Job(processes)


def speed_and_traffic(tf_keras_python: str | None, rounds: int) -> None:
    specs = {
        "tf_sparse, 1 worker": (sys.executable, "ours", 1),
        "tf_sparse, 2 workers": (sys.executable, "ours", 2),
        "tf_sparse, 2 workers, half precision": (sys.executable, "half", 2),
        "tf_sparse, 2 jobs of 1 worker at once": (sys.executable, "apart", 2),
    }
    if tf_keras_python:  # which takes the memory of the other jobs
        specs = {name: spec for name, spec in specs.items() if spec[1:] == ("ours", 2)}
        specs["tf-keras, 2 workers"] = (tf_keras_python, "tf-keras", 2)
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(job(python, kind, ZIPF_ROWS, n))
            for name, (python, kind, n) in specs.items()
        }
        turns: dict[str, list[Any]] = {name: [] for name in started}
        floors = []
        for _ in range(rounds + 1):
            floors += started["tf_sparse, 2 workers"].ask("floor")[0]
            for name, running in started.items():
                turns[name].append(running.ask("fit")[0])
                seconds = statistics.median(turns[name][-1][0])
                print(f"{name}: {1000 * seconds:.0f} ms a step", file=sys.stderr, flush=True)
        rows, dense = map(sum, zip(*started["tf_sparse, 2 workers"].ask("needed"), strict=True))

    print("| job | ms a step | examples a second | MB a step on the wire |\n|" + " --- |" * 4)
    sent = {}
    for name, (_, _, workers) in specs.items():
        seconds = statistics.median(t for times, _ in turns[name][1:] for t in times)
        sent[name] = statistics.mean(b for _, counts in turns[name][1:] for b in counts)
        print(
            f"| {name} | {1000 * seconds:.1f} | {workers * BATCH / seconds:,.0f} "
            f"| {sent[name] / 1e6:.2f} |"
        )
    print(
        f"\nThe collectives of a step by themselves take {1000 * statistics.median(floors):.1f} ms."
    )
    ratio = (sent["tf_sparse, 2 workers"] - dense) / rows
    print(
        f"\nDistinct remote rows and their gradients are {rows / 1e6:.2f} MB, and the dense "
        f"all-reduce {dense / 1e6:.2f} MB.\nAll else that we send is {ratio:.2f}x the former.\n"
    )


def memory_use(workers: int, folder: str) -> str:
    share = 2 * LARGE_ROWS * 4 * 64 / workers  # of the table and Adagrad's state
    with job(sys.executable, "ours", LARGE_ROWS, workers) as running:
        built = max(peak - bare for peak, bare in zip(running.built, running.bare, strict=True))
        cells = [f"{built / GIB:.2f} GiB, {built / share:.2f}x"]
        for command in ("save_checkpoint", "load_checkpoint"):
            added, seconds = map(max, zip(*running.ask(command, folder), strict=True))
            cells.append(f"{added / 2**20:.0f} MiB, {added / share:.0%}, {seconds:.0f} s")
    return f"| {workers} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tf-keras-python", help="an interpreter with tf-keras installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-workers", type=int, nargs="*", default=[2, 4])
    arguments = parser.parse_args()
    private_network.enter()
    if arguments.rounds:
        speed_and_traffic(arguments.tf_keras_python, arguments.rounds)
    if not arguments.memory_workers:
        return
    print("| workers | table and state, each | saving adds | loading adds |\n|" + " --- |" * 4)
    for workers in arguments.memory_workers:
        with tempfile.TemporaryDirectory() as folder:
            print(memory_use(workers, folder), flush=True)


if __name__ == "__main__":
    main()
