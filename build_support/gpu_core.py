"""Builds the GPU core's programs without TensorFlow: with nvcc, or for the host with c++."""

import hashlib
import os
import runpy
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = runpy.run_path(str(ROOT / "build_support/sources.bzl"))
TEST_SOURCES = [
    "cc/tests/main.cc",
    *(f"cc/tests/gpu/{part}_test.cc" for part in ("apply", "keys", "lookup")),
]
HOST_RUNTIME, PINNED_MEMORY = "cc/tests/gpu/host_runtime.cc", "cc/tests/gpu/pinned_memory.cu"


def digest(sources: Sequence[str], *settings: object) -> str:
    """Returns a name for what these sources compile to. It follows the project's headers too."""
    command = ["c++", "-x", "c++", "-MM", "-MG", "-I.", *sources]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).split()
    names = sorted({*sources, *(name for name in listed if name.startswith("cc/"))})
    texts = [(ROOT / name).read_text() for name in names]
    flags = [SOURCES[name] for name in ("COMPILE_FLAGS", "NVCC_FLAGS", "LINK_FLAGS")]
    return hashlib.sha256(repr((texts, flags, settings)).encode()).hexdigest()[:16]


def compile_all(
    sources: Sequence[str | Path], folder: Path, flags: Sequence[str] = (), nvcc: str | None = None
) -> list[Path]:
    """Without `nvcc`, kernels are compiled as C++ that runs their grids on the host."""

    def compile_one(source: str | Path) -> Path:
        output = folder / f"{Path(source).name}.o"
        command = ["c++", "-x", "c++", *SOURCES["COMPILE_FLAGS"], *flags]
        if nvcc and str(source).endswith(".cu"):
            command = [nvcc, *SOURCES["NVCC_FLAGS"]]
        subprocess.run([*command, "-I.", "-c", source, "-o", output], cwd=ROOT, check=True)
        return output

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, sources))


def link(inputs: Sequence[str | Path], output: Path) -> Path:
    subprocess.run(["c++", *inputs, *SOURCES["LINK_FLAGS"], "-o", output], check=True)
    return output
