"""Starts the workers of a cluster on this machine, each with its own `TF_CONFIG`."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


@contextlib.contextmanager
def started(
    commands: Sequence[Sequence[Any]], chief: bool = False, **options: Any
) -> Iterator[list[subprocess.Popen[Any]]]:
    """One worker for each command. Any that still runs when the block ends is killed."""
    addresses = free_addresses(len(commands))
    cluster = {"chief": addresses[:1], "worker": addresses[1:]} if chief else {"worker": addresses}
    tasks = [{"type": job, "index": i} for job, own in cluster.items() for i in range(len(own))]
    processes: list[subprocess.Popen[Any]] = []
    try:
        for command, task in zip(commands, tasks, strict=True):
            environment = {
                **os.environ,
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": task}),
            }
            processes.append(
                subprocess.Popen([str(part) for part in command], env=environment, **options)
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run(commands: Sequence[Sequence[Any]]) -> int:
    """Returns 0 once all workers have succeeded, and 1 as soon as one fails."""
    with started(commands) as processes:
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return int(any(statuses))
            time.sleep(0.1)
