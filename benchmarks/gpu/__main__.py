"""Builds the GPU core, checks it, and times it beside PyTorch. It needs no TensorFlow.

Checking needs nvcc and a GPU. Timing also needs NumPy and a PyTorch with CUDA.
"""

import argparse
import ctypes
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import cuda
from gpu_core import MANAGED_MEMORY, ROOT, SOURCES, TEST_SOURCES, compile_all, link


def build(toolkit: cuda.Toolkit, folder: Path) -> tuple[Path, Path]:
    """The tests, and the library to time."""
    core = compile_all(
        [*SOURCES["GPU_SOURCES"], *SOURCES["CUDA_SOURCES"]], folder, [], toolkit.nvcc
    )
    others = ["benchmarks/gpu/steps.cc", MANAGED_MEMORY, *TEST_SOURCES, *SOURCES["CORE_SOURCES"]]
    steps, *tests = compile_all(others, folder, ["-O1"], toolkit.nvcc)
    runtime = [toolkit.runtime, *SOURCES["CUDA_LINK_FLAGS"]]
    return (
        link([*tests, *core, *runtime], folder / "gpu_test"),
        link(["-shared", steps, *core, *runtime], folder / "steps.so"),
    )


def check(toolkit: cuda.Toolkit, tests: Path) -> None:
    name = "compute-sanitizer"
    sanitizer = shutil.which(name, path=Path(toolkit.nvcc).resolve().parent) or shutil.which(name)
    commands: list[list[str | Path]] = [[tests]]
    if sanitizer:
        commands += [
            [sanitizer, f"--tool={tool}", "--error-exitcode=1", tests]
            for tool in ("memcheck", "synccheck")
        ]
    for command in commands:
        print("$", *command, flush=True)
        if subprocess.run(command).returncode != 0:
            sys.exit("The check failed, so nothing is timed.")
    if not sanitizer:
        print(f"There is no {name} here, so the tests ran without it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="to build in")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    try:
        toolkit = cuda.find()
    except cuda.NoCudaError as error:
        sys.exit(str(error))
    print(f"Compiling with nvcc {toolkit.version}.", flush=True)
    tests, steps = build(toolkit, arguments.folder.resolve())
    check(toolkit, tests)
    if importlib.util.find_spec("torch") is None:
        sys.exit("The kernels are right. To time them, install PyTorch.")
    from benchmarks.gpu import timing

    timing.report(ctypes.CDLL(str(steps)), "cuda", arguments.rounds)


if __name__ == "__main__":
    main()
