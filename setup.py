"""Builds the op library against the user's own TensorFlow. Metadata is in pyproject.toml."""

import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = runpy.run_path("build_support/sources.bzl")
CUDA = runpy.run_path("build_support/cuda.py")
OLDEST_TENSORFLOW = "2.21"
KERAS = "keras>=3.16,<4"  # importing checks the private names, which any release may move
NUMPY = "numpy>=2,<3"  # Keras converts a variable with copy=None, which NumPy 1 refuses
OPS, CORE = "tf_sparse.ops._ops", "tf_sparse.ops._core"


def find_tensorflow(*arguments: str) -> dict[str, Any] | None:
    """Looks where this build runs, and then in the environment that it is for.

    pip isolates a build by setting two variables for the user's own interpreter. Without them that
    interpreter sees the user's packages again.
    """
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (dict(os.environ), outside):
        command = [sys.executable, "build_support/find_tensorflow.py", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise SystemExit(f"The installed TensorFlow cannot be imported:\n{result.stderr}")
        found: dict[str, Any] | None = json.loads(result.stdout.splitlines()[-1])
        if found:
            return found
    return None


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


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


class BuildLibraries(build_ext):
    """Compiles the core once for both libraries, and always afresh: TensorFlow may have changed."""

    def get_ext_filename(self, fullname: str) -> str:
        # The op library is no Python module, and must not look like one.
        if fullname.endswith("_ops"):
            return os.path.join(*fullname.split(".")[:-1], "libtf_sparse_ops.so")
        return str(super().get_ext_filename(fullname))

    def build_extensions(self) -> None:
        import pybind11

        self.tensorflow = tensorflow = find_tensorflow("--flags") or {}
        if not tensorflow or release(tensorflow["version"]) < release(OLDEST_TENSORFLOW):
            raise SystemExit(
                f"tf_sparse needs TensorFlow {OLDEST_TENSORFLOW} or later, but found "
                f"{tensorflow.get('version', 'none')}. Install or upgrade it first."
            )
        op_flags = ["-isystem", tensorflow["include"], *(f"-D{d}" for d in tensorflow["defines"])]
        groups = {"OP": op_flags, "CORE": [], "PYTHON": ["-isystem", pybind11.get_include()]}
        self.cuda = cuda = find_cuda()
        if cuda:
            groups = {"CUDA": [], "GPU": [], "GPU_OP": op_flags, **groups}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            jobs = {
                group: [pool.submit(self.compile, s, flags) for s in SOURCES[f"{group}_SOURCES"]]
                for group, flags in groups.items()
            }
        objects = {group: [job.result() for job in jobs[group]] for group in groups}
        op_link_flags = [tensorflow["library"], *SOURCES["OP_LINK_FLAGS"]]
        if cuda:
            objects["OP"] += [*objects["GPU_OP"], *objects["GPU"], *objects["CUDA"]]
            op_link_flags = [cuda.runtime, *SOURCES["CUDA_LINK_FLAGS"], *op_link_flags]
        self.link(OPS, objects["OP"] + objects["CORE"], op_link_flags)
        self.link(CORE, objects["PYTHON"] + objects["CORE"], [])
        self.record_build()

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self.record_build()

    def compile(self, source: str, flags: list[str]) -> str:
        if source.endswith(".cu"):
            path = Path(self.build_temp, f"{source}.o")
            path.parent.mkdir(parents=True, exist_ok=True)
            command = [self.cuda.nvcc, *SOURCES["NVCC_FLAGS"], "-I.", "-c", source, "-o", path]
            if subprocess.run(command).returncode != 0:
                raise SystemExit(f"nvcc failed on {source}. TF_SPARSE_CUDA=0 builds without it.")
            return str(path)
        (output,) = self.compiler.compile(
            [source],
            self.build_temp,
            include_dirs=["."],
            extra_postargs=SOURCES["COMPILE_FLAGS"] + flags,
        )
        return str(output)

    def link(self, name: str, objects: list[str], flags: list[str]) -> None:
        output = Path(self.get_ext_fullpath(name))
        output.unlink(missing_ok=True)
        self.compiler.link_shared_object(
            objects, str(output), extra_postargs=SOURCES["LINK_FLAGS"] + flags, target_lang="c++"
        )

    def record_build(self) -> None:
        record = {"tensorflow": self.tensorflow["version"], "cuda": self.cuda and self.cuda.version}
        Path(self.get_ext_fullpath(OPS)).with_name("build.json").write_text(json.dumps(record))


# Never pinned, and named as the user has it, so that installing leaves their TensorFlow alone.
installed = find_tensorflow()
distribution = installed["distribution"] if installed else "tensorflow"
needs_tensorflow = [f"{distribution}>={OLDEST_TENSORFLOW}"] if distribution else []

setup(
    setup_requires=[] if installed else needs_tensorflow,
    install_requires=[*needs_tensorflow, KERAS, NUMPY, "rich"],
    ext_modules=[
        Extension(OPS, SOURCES["CORE_SOURCES"] + SOURCES["OP_SOURCES"]),
        Extension(CORE, SOURCES["PYTHON_SOURCES"]),
    ],
    cmdclass={"build_ext": BuildLibraries},
)
