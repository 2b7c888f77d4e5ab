"""Bytes and step times of the click model on two workers, over a link of limited speed.

Each worker has one core and a network namespace of its own. It needs root, `ip` and `tc`.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.common import jobs

INTERFACE = "wire"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # kept for documentation, and seen only in the namespaces
# Each is a compression and a wire_dtype.
MODES = [
    ("None", None),
    ("Float16", None),
    ("TopK", None),
    ("None", "bfloat16"),
    ("TopK", "bfloat16"),
    ("TopK", "float16"),
]


class LinkedCluster(jobs.Cluster):
    def check_network(self) -> None:
        """Checks nothing, since each worker enters a namespace that only the other can reach."""


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def linked_namespaces() -> Iterator[list[str]]:
    names = [f"tf_sparse_{os.getpid()}_{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                run(f"ip -n {name} link set {interface} up")
        yield names


def limit(names: list[str], rate: str) -> None:
    bucket = f"tbf rate {rate} burst 128kb latency 50ms"
    for name in names:
        run(f"tc -n {name} qdisc replace dev {INTERFACE} root {bucket}")


@contextlib.contextmanager
def workers(names: list[str], width: int, batch: int) -> Iterator[list[Any]]:
    with LinkedCluster(worker=2) as cluster:
        cluster.jobs["worker"] = [f"{address}:2222" for address in ADDRESSES]
        yield [
            cluster.start(
                "worker",
                index,
                [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    sys.executable,
                    "-m",
                    "benchmarks.slow_link.job",
                    index,
                    INTERFACE,
                    width,
                    batch,
                ],
                **jobs.PIPES,
            )
            for index, name in enumerate(names)
        ]


def dense_bytes(processes: list[Any]) -> None:
    print("| compression | kB a step from each worker | share |\n|" + " --- |" * 3)
    sent = {name: statistics.mean(jobs.ask(processes, "dense", name)) for name, _ in MODES[:3]}
    for name, size in sent.items():
        print(f"| {name} | {size / 1e3:,.0f} | {size / sent['None']:.3f} |")


def steps(processes: list[Any], rounds: int) -> None:
    turns = [[jobs.ask(processes, "fit", *mode)[0] for mode in MODES] for _ in range(rounds + 1)]
    print("| compression | wire_dtype | MB a step | ms a step | speed-up |\n|" + " --- |" * 5)
    plain = None
    for (compression, dtype), answers in zip(MODES, zip(*turns[1:], strict=True), strict=True):
        seconds = statistics.median(t for times, _ in answers for t in times)
        sent = statistics.mean(b for _, counts in answers for b in counts)
        plain = plain or seconds
        cells = f"{sent / 1e6:.2f} | {1000 * seconds:.1f} | {plain / seconds:.2f}"
        print(f"| {compression} | {dtype} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16, help="of the tables")
    parser.add_argument("--batch", type=int, default=1024, help="over both workers")
    parser.add_argument("--rates", nargs="+", default=["1gbit"], help="as tc writes them")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with (
        linked_namespaces() as names,
        workers(names, arguments.width, arguments.batch) as processes,
    ):
        dense_bytes(processes)
        for rate in arguments.rates:
            limit(names, rate)
            print(f"\n{rate}")
            steps(processes, arguments.rounds)


if __name__ == "__main__":
    main()
