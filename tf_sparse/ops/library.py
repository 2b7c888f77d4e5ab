"""Loads the op library, and says for which dtypes and devices it has kernels."""

import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_sparse.compat.tf.resources import declare_read_only
from tf_sparse.ops import installation


def load(path: Path) -> Any:
    """Returns the ops of the library at `path`."""
    try:
        return tf.load_op_library(str(path))
    except tf.errors.NotFoundError as error:
        raise installation.unusable(
            f"tf_sparse's library does not load into this build of TensorFlow {tf.__version__}."
        ) from error


BUILD, kernels = installation.BUILD, load(installation.LIBRARY)

# step/gradient.py gives lookups their gradients.
for _op in ("Deduplicate", "DeduplicateSpread", "PackBags", "Pool", "Score", "Unique"):
    tf.no_gradient(f"TfSparse{_op}")
for _op in ("Compare", "Nearest", "PoolVariable", "ScoreVariable"):
    tf.no_gradient(f"TfSparse{_op}")
    declare_read_only(f"TfSparse{_op}")


def sees_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


# For each GPU that has been tried, by its index: why the CUDA kernels cannot run there, or "".
_problems: dict[int, str] = {}


def _cuda_problem(index: int) -> str:
    """Returns why the CUDA kernels cannot run on one GPU, or an empty string."""
    if not BUILD["cuda"]:
        return (
            "it was built without CUDA. With nvcc 12 or 13 on the PATH, this builds them:\n"
            f"  TF_SPARSE_CUDA=1 {installation.rebuild_command()}"
        )
    with tf.init_scope(), tf.device(None), tf.device(f"GPU:{index}"):
        problem = kernels.tf_sparse_cuda_problem().numpy().decode()
    return problem and (
        f"they were built with CUDA {BUILD['cuda']}, which says of GPU:{index}: {problem}."
    )


def try_gpu(device: str) -> None:
    """Tries the kernels on a device, if it is a GPU that is new to us. The first to fail warns.

    A device of another process is judged by this one's GPU of the same index.
    """
    spec = tf.DeviceSpec.from_string(device)
    index = spec.device_index or 0
    if spec.device_type != "GPU" or index in _problems or any(_problems.values()):
        return
    _problems[index] = _cuda_problem(index)
    if _problems[index]:
        warnings.warn(
            "On GPUs tf_sparse takes its slower portable form. The CUDA kernels are not used, "
            f"because {_problems[index]}",
            stacklevel=2,
        )


def cuda_works() -> bool:
    """Whether the CUDA kernels run on every GPU that has been tried, or else on the first.

    The replicas of a step must all take one form, so one GPU that fails decides for all.
    """
    if not _problems:
        try_gpu("GPU:0")
    return not any(_problems.values())


def _device_type(device: str) -> str:
    """Returns "CPU" or "GPU". Without a device, it goes by where the caller's ops would run."""
    if not device and sees_gpu():
        return tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type or "GPU"
    return tf.DeviceSpec.from_string(device).device_type or "CPU"


def runs_on_gpu() -> bool:
    """Whether the caller's ops would run on a GPU."""
    return _device_type("") == "GPU"


def is_on_gpu(variable: tf.Variable) -> bool:
    return _device_type(variable.device) == "GPU"


def has_kernel(dtype: tf.DType, device: str = "") -> bool:
    """Whether our ops can compute in this dtype on this device, or else on the caller's."""
    if dtype != tf.float32:
        return False
    try_gpu(device)
    kind = _device_type(device)
    return kind == "CPU" or (kind == "GPU" and cuda_works())


def use_huge_pages(variable: tf.Variable) -> None:
    """Asks the system to back a host variable with huge pages. See cc/cpu/huge_pages.h."""
    if _device_type(variable.device) == "CPU":
        kernels.tf_sparse_use_huge_pages(variable.handle)
