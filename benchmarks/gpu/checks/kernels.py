"""Runs each test of cc/tests/gpu in a process of its own, since a failed one aborts."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.gpu import build
from benchmarks.gpu.part import Checks, FailedError, NotRunError, Settings


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        output = (result.stderr + result.stdout)[:4000]
        raise FailedError(
            f"{' '.join(map(str, command))} ended with {result.returncode}:\n{output}"
        )


def plain(settings: Settings, *wrapper: str) -> Checks:
    tests = build.tests_path(settings)
    names = subprocess.check_output([tests, "--list"], text=True).split()
    return {name: partial(_run, *wrapper, tests, name) for name in names}


def _sanitized(tool: str, settings: Settings) -> Checks:
    name = "compute-sanitizer"
    if settings.stand_in:
        raise NotRunError(f"{name} needs a card.")
    beside_nvcc = Path(build.find_toolkit()["nvcc"]).resolve().parent
    found = shutil.which(name, path=beside_nvcc) or shutil.which(name)
    if not found:
        raise NotRunError(f"{name} is neither beside nvcc nor on the PATH.")
    return plain(settings, found, f"--tool={tool}", "--error-exitcode=1")


memcheck, synccheck = partial(_sanitized, "memcheck"), partial(_sanitized, "synccheck")
