"""Finds nvcc. As a script, prints what it found as JSON for Bazel."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

VERSIONS = (12, 13)


class NoCudaError(Exception):
    """Says why there is no usable toolkit."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    runtime: str  # libcudart_static.a


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise NoCudaError(f"{command[0]} does not work: {result.stderr.strip()}")
    return result.stdout + result.stderr


def find() -> Toolkit:
    """Looks in $CUDA_HOME, then on the PATH, then in /usr/local/cuda."""
    homes = (os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    folders = (homes[0] and f"{homes[0]}/bin", os.environ.get("PATH"), f"{homes[1]}/bin")
    nvcc = shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))
    if nvcc is None:
        raise NoCudaError("nvcc was not found. Put it on the PATH, or set CUDA_HOME.")
    version = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version"))
    if version is None or int(version[2]) not in VERSIONS:
        raise NoCudaError(f"{nvcc} is not of CUDA {' or '.join(map(str, VERSIONS))}.")
    # Compiling shows whether it accepts the C++ compiler, and where its libraries are.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.cu")
        source.write_text("#include <cub/version.cuh>\n")
        log = _run(nvcc, "--verbose", "-std=c++17", "-c", source, "-o", source.with_suffix(".o"))
    runtime = "libcudart_static.a"
    candidates = [Path(folder, runtime) for folder in re.findall(r'-L([^"\s]+)', log)]
    candidates.append(
        Path(_run(os.environ.get("CXX", "c++").split()[-1], f"-print-file-name={runtime}").strip())
    )
    for candidate in filter(Path.exists, candidates):
        return Toolkit(nvcc, version[1], str(candidate.resolve()))
    raise NoCudaError(f"The toolkit of {nvcc} has no {runtime}.")


if __name__ == "__main__":
    try:
        print(json.dumps(dataclasses.asdict(find())))
    except NoCudaError as error:
        raise SystemExit(str(error)) from None
