"""Compiles and links the native libraries, for setup.py and for the wheel. Runs from the root."""

import os
import runpy
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

SOURCES = runpy.run_path("build_support/sources.bzl")
CUDA = runpy.run_path("build_support/cuda.py")


def find_cuda() -> Any:
    """The toolkit to build the GPU kernels with, or None."""
    setting = os.environ.get("TF_SPARSE_CUDA", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"TF_SPARSE_CUDA must be 0, 1 or unset, but is {setting!r}.")
    try:
        return None if setting == "0" else CUDA["find"]()
    except CUDA["NoCudaError"] as error:
        if setting == "1":
            raise SystemExit(f"TF_SPARSE_CUDA=1, but {error}") from None
        print(f"Building without the CUDA kernels: {error}")
        return None


class Builder:
    """Builds with setuptools' `compiler`, and keeps the objects in `folder`."""

    def __init__(self, compiler: Any, folder: Path) -> None:
        self.compiler = compiler
        self.folder = folder
        self.cuda = find_cuda()

    def build(self, op_libraries: dict[Path, dict[str, Any]], core_module: Path | None) -> None:
        """Links each op library to its TensorFlow, which is described as by find_tensorflow.py.

        What includes no TensorFlow is compiled once for all of them.
        """
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:

            def start(group: str, flags: list[str], folder: Path) -> list[Future[str]]:
                sources = SOURCES[f"{group}_SOURCES"]
                return [pool.submit(self.compile, s, flags, folder) for s in sources]

            gpu_groups = ["GPU", "CUDA"] if self.cuda else []
            gpu = [job for group in gpu_groups for job in start(group, [], self.folder)]
            ops = {}
            for output, tensorflow in op_libraries.items():
                flags = ["-isystem", tensorflow["include"]]
                flags += [f"-D{define}" for define in tensorflow["defines"]]
                folder = self.folder / tensorflow["version"]
                ops[output] = start("OP", flags, folder)
                ops[output] += start("GPU_OP", flags, folder) if self.cuda else []
            core = start("CORE", [], self.folder)
            if core_module:
                import pybind11

                module = start("PYTHON", ["-isystem", pybind11.get_include()], self.folder)
                self.link(core_module, module + core, [])
        cuda_flags = [self.cuda.runtime, *SOURCES["CUDA_LINK_FLAGS"]] if self.cuda else []
        for output, tensorflow in op_libraries.items():
            flags = [*cuda_flags, tensorflow["library"], *SOURCES["OP_LINK_FLAGS"]]
            self.link(output, ops[output] + gpu + core, flags)

    def compile(self, source: str, flags: list[str], folder: Path) -> str:
        if source.endswith(".cu"):
            path = folder / f"{source}.o"
            path.parent.mkdir(parents=True, exist_ok=True)
            command = [self.cuda.nvcc, *SOURCES["NVCC_FLAGS"], "-I.", "-c", source, "-o", path]
            if subprocess.run(command).returncode != 0:
                raise SystemExit(f"nvcc failed on {source}. TF_SPARSE_CUDA=0 builds without it.")
            return str(path)
        (output,) = self.compiler.compile(
            [source],
            str(folder),
            include_dirs=["."],
            extra_postargs=SOURCES["COMPILE_FLAGS"] + flags,
        )
        return str(output)

    def link(self, output: Path, jobs: list[Future[str]], flags: list[str]) -> None:
        output.unlink(missing_ok=True)
        self.compiler.link_shared_object(
            [job.result() for job in jobs],
            str(output),
            extra_postargs=SOURCES["LINK_FLAGS"] + flags,
            target_lang="c++",
        )
