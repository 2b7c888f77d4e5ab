"""Loads the op library, and says when it serves."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import tensorflow as tf

from tf_sparse.keras_private import compiling_with_xla, declare_read_only

_FOLDER = Path(__file__).parent


def _source() -> str:
    """Where pip installed this package from, if it can be compiled again from there."""
    try:
        origin = json.loads(
            importlib.metadata.distribution("tf_sparse").read_text("direct_url.json") or "{}"
        )
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if not url or url.endswith(".whl"):
        return "<folder, sdist or git URL of tf_sparse>"
    if "vcs_info" in origin:
        return shlex.quote(f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}")
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return editable + shlex.quote(unquote(urlparse(url).path) if url.startswith("file:") else url)


def _unusable(cause: str) -> ImportError:
    return ImportError(
        f"{cause} This compiles it for the TensorFlow that you have:\n"
        f"  {shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps "
        f"--no-cache-dir {_source()}"
    )


def load(folder: Path) -> tuple[dict[str, Any], Any]:
    """Returns the record of the build in `folder`, and its ops."""
    try:
        build = json.loads((folder / "build.json").read_text())
    except FileNotFoundError:
        raise _unusable(
            f"tf_sparse has no compiled library in {folder}. If that is a source folder and the "
            "package is installed, start Python somewhere else."
        ) from None
    if build["tensorflow"] != tf.__version__:
        raise _unusable(
            f"tf_sparse was built for TensorFlow {build['tensorflow']}, "
            f"but TensorFlow {tf.__version__} is installed."
        )
    try:
        return build, tf.load_op_library(str(folder / "libtf_sparse_ops.so"))
    except tf.errors.NotFoundError as error:
        raise _unusable(
            f"tf_sparse's library does not load into this build of TensorFlow {tf.__version__}."
        ) from error


BUILD, kernels = load(_FOLDER)

# distribute/backward.py gives lookups their gradients.
for _op in ("Deduplicate", "DeduplicateSpread", "PackBags", "Pool", "PoolVariable", "Unique"):
    tf.no_gradient(f"TfSparse{_op}")
declare_read_only("TfSparsePoolVariable")


def on_cpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type in (None, "CPU")


def has_kernel(dtype: tf.DType, device: str = "") -> bool:
    """Whether a custom op can run here. If not, the portable form does."""
    return dtype == tf.float32 and on_cpu(device) and not compiling_with_xla()


def use_huge_pages(variable: tf.Variable) -> None:
    """See cc/cpu/huge_pages.h."""
    if on_cpu(variable.device):
        kernels.tf_sparse_use_huge_pages(variable.handle)
