"""Compiles the wheel's op libraries into build/wheel, one for each series of TensorFlow."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from libraries import Builder
from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext

# The release that each series' library is compiled against. docs/installing.md has the evidence
# that it serves the others, which a new series needs too.
RELEASES = {"2.21": "2.21.0", "2.22": "2.22.1"}
# What tf.sysconfig.get_compile_flags() gives in those. Asking it would take a whole installation.
DEFINES = ["_GLIBCXX_USE_CXX11_ABI=1", "EIGEN_MAX_ALIGN_BYTES=64"]
HEADERS, FRAMEWORK = "tensorflow/include/", "tensorflow/libtensorflow_framework.so.2"
# The smaller of the two, where it exists. A library that links to it loads into both.
DISTRIBUTION = "tensorflow-cpu" if platform.machine() == "x86_64" else "tensorflow"
DOWNLOADS = Path(".tools/tensorflow")
OUTPUT = Path("build/wheel")


def fetch(release: str) -> dict[str, Any]:
    """Unpacks a release's headers and framework library, unless they are here, and says where."""
    folder = DOWNLOADS / release
    if not folder.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as draft:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            # Neither part depends on Python, and this one may be too new for the release.
            download += ["--python-version=3.11", f"--dest={draft}", f"{DISTRIBUTION}=={release}"]
            subprocess.run(download, check=True)
            with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as archive:
                names = [n for n in archive.namelist() if n.startswith((HEADERS, FRAMEWORK))]
                archive.extractall(Path(draft, release), names)
            Path(draft, release).rename(folder)
    return {
        "version": release,
        "include": str(folder / HEADERS),
        "defines": DEFINES,
        "library": str(folder / FRAMEWORK),
    }


class BuildForWheel(build_ext):
    """Setuptools prepares the compiler, so it has the same flags as in a build from source."""

    def build_extensions(self) -> None:
        builder = Builder(self.compiler, Path("build/wheel_objects"))
        libraries = {series: f"libtf_sparse_ops_{series}.so" for series in RELEASES}
        shutil.rmtree(OUTPUT, ignore_errors=True)
        builder.build({OUTPUT / libraries[s]: fetch(RELEASES[s]) for s in RELEASES}, None)
        record = {"libraries": libraries, "cuda": builder.cuda and builder.cuda.version}
        (OUTPUT / "build.json").write_text(json.dumps(record))


if __name__ == "__main__":
    settings = {"ext_modules": [Extension("ops", [])], "cmdclass": {"build_ext": BuildForWheel}}
    Distribution(settings).run_command("build_ext")
