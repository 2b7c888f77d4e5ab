"""Builds the op library against the user's own TensorFlow. Metadata is in pyproject.toml."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = runpy.run_path("build_support/sources.bzl")
Builder = runpy.run_path("build_support/libraries.py")["Builder"]
OLDEST_TENSORFLOW = "2.21"
KERAS = "keras>=3.16,<4"  # importing checks the private names, which any release may move
NUMPY = "numpy>=2,<3"  # Keras converts a variable with copy=None, which NumPy 1 refuses
REQUIREMENTS = [KERAS, NUMPY, "rich"]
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
        self.tensorflow = tensorflow = find_tensorflow("--flags") or {}
        if not tensorflow or release(tensorflow["version"]) < release(OLDEST_TENSORFLOW):
            raise SystemExit(
                f"tf_sparse needs TensorFlow {OLDEST_TENSORFLOW} or later, but found "
                f"{tensorflow.get('version', 'none')}. Install or upgrade it first."
            )
        builder = Builder(self.compiler, Path(self.build_temp))
        ops, core = (Path(self.get_ext_fullpath(name)) for name in (OPS, CORE))
        builder.build({ops: tensorflow}, core)
        self.cuda = builder.cuda
        self.record_build()

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self.record_build()

    def record_build(self) -> None:
        record = {"tensorflow": self.tensorflow["version"], "cuda": self.cuda and self.cuda.version}
        Path(self.get_ext_fullpath(OPS)).with_name("build.json").write_text(json.dumps(record))


def for_the_wheel() -> dict[str, Any]:
    """Compiles nothing, because build_support/wheel_pack.py adds the libraries.

    TensorFlow is no requirement, as pip would add `tensorflow` beside a user's `tensorflow-cpu`.
    The versions that the wheel serves accept NumPy 2.6, but cannot be imported beside it.
    """
    return {"install_requires": [*REQUIREMENTS, "numpy<2.6"]}


def from_source() -> dict[str, Any]:
    # Never pinned, and named as the user has it, so that installing leaves their TensorFlow alone.
    installed = find_tensorflow()
    distribution = installed["distribution"] if installed else "tensorflow"
    needs_tensorflow = [f"{distribution}>={OLDEST_TENSORFLOW}"] if distribution else []
    return {
        "setup_requires": [] if installed else needs_tensorflow,
        "install_requires": [*needs_tensorflow, *REQUIREMENTS],
        "ext_modules": [
            Extension(OPS, SOURCES["CORE_SOURCES"] + SOURCES["OP_SOURCES"]),
            Extension(CORE, SOURCES["PYTHON_SOURCES"]),
        ],
        "cmdclass": {"build_ext": BuildLibraries},
    }


setup(**for_the_wheel() if os.environ.get("TF_SPARSE_PACK_WHEEL") else from_source())
