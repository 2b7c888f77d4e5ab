"""Starts the tasks of a cluster on this machine, each with its own `TF_CONFIG`.

Call `private_network.enter()` first, so that nothing else can reach their ports.
"""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

import private_network


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


class Cluster:
    """A cluster's addresses and tasks. Any task left when its `with` block ends is killed."""

    def __init__(self, **tasks_by_job: int) -> None:
        self.check_network()
        addresses = iter(free_addresses(sum(tasks_by_job.values())))
        self.jobs = {
            job: [next(addresses) for _ in range(count)]
            for job, count in tasks_by_job.items()
            if count
        }
        self.tasks = [(job, i) for job, hosts in self.jobs.items() for i in range(len(hosts))]
        self._processes: list[subprocess.Popen[Any]] = []

    def check_network(self) -> None:
        private_network.require()

    def launch(self, command: list[str], **options: Any) -> subprocess.Popen[Any]:
        return subprocess.Popen(command, **options)

    def start(
        self, job: str, index: int, command: Sequence[Any], **options: Any
    ) -> subprocess.Popen[Any]:
        config = {"cluster": self.jobs, "task": {"type": job, "index": index}}
        environment = {**os.environ, "TF_CONFIG": json.dumps(config)}
        process = self.launch([str(part) for part in command], env=environment, **options)
        self._processes.append(process)
        return process

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: Any) -> None:
        for process in self._processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def started(
    commands: Sequence[Sequence[Any]], chief: bool = False, **options: Any
) -> Iterator[list[subprocess.Popen[Any]]]:
    """One worker for each command, of which the first may be called the chief."""
    with Cluster(chief=int(chief), worker=len(commands) - chief) as cluster:
        pairs = zip(cluster.tasks, commands, strict=True)
        yield [cluster.start(*task, command, **options) for task, command in pairs]


def wait(processes: Sequence[subprocess.Popen[Any]], needed: int) -> int:
    """Returns 0 once the first `needed` have succeeded, and 1 as soon as any fails."""
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses) or None not in statuses[:needed]:
            return int(any(statuses))
        time.sleep(0.1)


def run(commands: Sequence[Sequence[Any]]) -> int:
    with started(commands) as processes:
        return wait(processes, len(processes))
