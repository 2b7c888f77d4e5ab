"""Describes the TensorFlow of the interpreter that runs this file, as JSON, for both builds.

Prints `null` if there is none. With `--flags` it imports TensorFlow, which takes seconds.
"""

import importlib.metadata
import importlib.util
import json
import sys
import sysconfig
from pathlib import Path
from typing import Any

DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")


def installed_distribution() -> str | None:
    for name in DISTRIBUTIONS:
        try:
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        return name
    return None


def describe(with_flags: bool) -> dict[str, Any] | None:
    if importlib.util.find_spec("tensorflow") is None:
        return None
    found: dict[str, Any] = {"distribution": installed_distribution()}
    if with_flags:
        import tensorflow as tf

        (library,) = (f[3:] for f in tf.sysconfig.get_link_flags() if f.startswith("-l:"))
        found.update(
            version=tf.__version__,
            include=tf.sysconfig.get_include(),
            defines=[f[2:] for f in tf.sysconfig.get_compile_flags() if f.startswith("-D")],
            library=str(Path(tf.sysconfig.get_lib(), library)),
            python_include=sysconfig.get_paths()["include"],
        )
    return found


if __name__ == "__main__":
    print(json.dumps(describe("--flags" in sys.argv)))
