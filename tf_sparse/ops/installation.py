"""Picks the op library for the installed TensorFlow, or says how to get one.

The package imports this first, since a missing or old TensorFlow would fail any other import with a
message that does not help.

build.json records the build. One from source names its exact "tensorflow". The wheel's has
"libraries" instead, with a file name for each series, such as 2.22.
"""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

_FOLDER = Path(__file__).parent


def _source() -> str:
    """Returns pip's arguments for the source of this package."""
    if (archive := _FOLDER / "source.tar.gz").exists():  # which the wheel carries
        return shlex.quote(str(archive))
    try:
        origin = json.loads(
            importlib.metadata.distribution("tf_sparse").read_text("direct_url.json") or "{}"
        )
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    # The wheel's archive is removed by the installation that is made from it.
    if not url or url.endswith((".whl", f"/ops/{archive.name}")):
        return "<folder, sdist or git URL of tf_sparse>"
    if "vcs_info" in origin:
        return shlex.quote(f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}")
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return editable + shlex.quote(unquote(urlparse(url).path) if url.startswith("file:") else url)


def _pip_install() -> str:
    return f"{shlex.quote(sys.executable)} -m pip install"


def rebuild_command() -> str:
    return f"{_pip_install()} --force-reinstall --no-deps --no-cache-dir {_source()}"


def unusable(cause: str) -> ImportError:
    return ImportError(
        f"{cause} This compiles it for the TensorFlow that you have:\n  {rebuild_command()}"
    )


def read_record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "build.json").read_text())
    except FileNotFoundError:
        raise unusable(
            f"tf_sparse has no compiled library in {folder}. If that is a source folder and the "
            "package is installed, start Python somewhere else."
        ) from None


def served(build: dict[str, Any]) -> str:
    """Returns the versions of TensorFlow that a build is for, in words."""
    return " and ".join(build.get("libraries") or [build["tensorflow"]])


def _mismatch(build: dict[str, Any], found: str) -> ImportError:
    version = f"{[*build['libraries']][-1]}.*" if "libraries" in build else build["tensorflow"]
    # Both distributions install the same folder, so a user must keep to the one that they have.
    has_cpu = any(importlib.metadata.distributions(name="tensorflow-cpu"))
    requirement = f"{'tensorflow-cpu' if has_cpu else 'tensorflow'}=={version}"
    return ImportError(
        f"tf_sparse was built for TensorFlow {served(build)}, but {found}. "
        f"This installs one that it works with:\n  {_pip_install()} '{requirement}'\n"
        "Or, once any TensorFlow from 2.21 on is installed, this compiles tf_sparse for it:\n"
        f"  {rebuild_command()}"
    )


def _tensorflow_version(build: dict[str, Any]) -> str:
    if importlib.util.find_spec("tensorflow") is None:
        raise _mismatch(build, "no TensorFlow is installed")
    try:
        import tensorflow as tf

        return tf.__version__
    except Exception as error:  # An old TensorFlow beside NumPy 2 raises errors of several types.
        raise _mismatch(build, f"the installed one cannot be imported ({error})") from error


def library_name(build: dict[str, Any], version: str) -> str:
    """Returns the file of a build that serves this version of TensorFlow."""
    if version == build.get("tensorflow"):
        return "libtf_sparse_ops.so"
    # The C++ interface of a nightly or a release candidate may differ from its series'.
    release = re.fullmatch(r"(\d+\.\d+)\.\d+", version)
    if release and release[1] in build.get("libraries", {}):
        return build["libraries"][release[1]]
    raise _mismatch(build, f"TensorFlow {version} is installed")


BUILD = read_record(_FOLDER)
IS_WHEEL = "libraries" in BUILD
LIBRARY = _FOLDER / library_name(BUILD, _tensorflow_version(BUILD))
