"""Talks to the tasks of a benchmark's cluster, in lines of JSON. task.py is the other end."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from local_cluster import Cluster, started

__all__ = ["PIPES", "Cluster", "answers", "ask", "started"]

PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def answers(processes: Sequence[Any]) -> list[Any]:
    return [json.loads(process.stdout.readline()) for process in processes]


def ask(processes: Sequence[Any], *request: Any) -> list[Any]:
    for process in processes:
        print(json.dumps(request), file=process.stdin, flush=True)
    return answers(processes)
