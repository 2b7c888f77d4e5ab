"""Packs the package and the libraries of wheel_libraries.py into one wheel in dist/."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from wheel_libraries import FRAMEWORK, OUTPUT

SOURCE_FILES = ["MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
SOURCE_FOLDERS = ["build_support", "cc", "tf_sparse"]
DIST = Path("dist")


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, env={**os.environ, "TF_SPARSE_PACK_WHEEL": "1"})


def copy_source(target: Path) -> None:
    """In a copy, nothing that an earlier build left in the checkout can get into the wheel."""
    built = shutil.ignore_patterns("*.so", "__pycache__", "build.json")
    for folder in SOURCE_FOLDERS:
        shutil.copytree(folder, target / folder, ignore=built)
    for file in SOURCE_FILES:
        shutil.copy(file, target)


def pack(draft: Path) -> None:
    source = draft / "tf_sparse"
    copy_source(source)
    # With the source at hand, the command that an import error gives can be run as it is.
    archive = shutil.make_archive(str(draft / "source"), "gztar", draft, source.name)
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        draft,
        source,
    )

    (plain,) = draft.glob("*.whl")
    run("wheel", "unpack", "--dest", draft / "unpacked", plain)
    (unpacked,) = (draft / "unpacked").iterdir()
    ops = unpacked / "tf_sparse/ops"
    for file in (Path(archive), *OUTPUT.iterdir()):
        shutil.copy(file, ops)
    # Some Pythons link with a search path to their own folder.
    run("patchelf", "--remove-rpath", *ops.glob("*.so"))
    run("wheel", "pack", "--dest-dir", draft, unpacked)

    for old in DIST.glob("tf_sparse-*.whl"):
        old.unlink()
    # TensorFlow has loaded its framework library before ours needs it.
    run("auditwheel", "repair", "--exclude", Path(FRAMEWORK).name, "--wheel-dir", DIST, plain)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pack(Path(folder))
