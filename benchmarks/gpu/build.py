"""Builds the kernels' tests, and the library behind core.py. An unchanged source is not rebuilt."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_core import (
    HOST_RUNTIME,
    PINNED_MEMORY,
    ROOT,
    SOURCES,
    TEST_SOURCES,
    compile_all,
    digest,
    link,
)

from benchmarks.gpu.part import Checks, FailedError, NotRunError, Settings

LIBRARY_SOURCES = ["benchmarks/gpu/core.cc", "benchmarks/gpu/card.cu"]


def _folder(settings: Settings) -> Path:
    return Path(settings.folder, "host" if settings.stand_in else "cuda")


def tests_path(settings: Settings) -> Path:
    return _folder(settings) / "gpu_test"


def library_path(settings: Settings) -> Path:
    return _folder(settings) / "core.so"


def find_toolkit() -> dict[str, str]:
    """Runs cuda.py as a script, since a package of that name comes with PyTorch."""
    script = ROOT / "build_support/cuda.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    if result.returncode != 0:
        raise NotRunError(result.stderr.strip())
    return json.loads(result.stdout)


def _build(settings: Settings) -> str:
    toolkit = {} if settings.stand_in else find_toolkit()
    folder, nvcc = _folder(settings), toolkit.get("nvcc")
    folder.mkdir(parents=True, exist_ok=True)

    def compiled(source: str) -> Path:
        # What is timed is optimised as in the package. Optimising the rest would only take longer.
        flags = [] if toolkit and source in LIBRARY_SOURCES else ["-O0"]
        path = folder / f"{Path(source).name}.{digest([source], flags, toolkit)}.o"
        if not path.exists():  # It is moved into place whole, since the runner may kill a build.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                (made,) = compile_all([source], Path(scratch), flags, nvcc)
                made.replace(path)
        return path

    groups = [
        [*SOURCES["GPU_SOURCES"], *(SOURCES["CUDA_SOURCES"] if toolkit else [HOST_RUNTIME])],
        [*TEST_SOURCES, *SOURCES["CORE_SOURCES"], *([PINNED_MEMORY] if toolkit else [])],
        LIBRARY_SOURCES,
    ]
    runtime = [toolkit["runtime"], *SOURCES["CUDA_LINK_FLAGS"]] if toolkit else []
    try:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            kernels, tests, library = map(list, [pool.map(compiled, group) for group in groups])
        link([*tests, *kernels, *runtime], tests_path(settings))
        link(["-shared", *library, *kernels, *runtime, "-Wl,-z,defs"], library_path(settings))
    except subprocess.CalledProcessError as error:
        raise FailedError(f"This failed: {' '.join(map(str, error.cmd))}") from None
    return f"with nvcc {toolkit['version']}" if toolkit else "for the host"


def core(settings: Settings) -> Checks:
    return {"the kernels compile": lambda: _build(settings)}
