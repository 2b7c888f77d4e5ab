"""What can be checked of a build with CUDA, and of the choice of back end, without a GPU."""

import re
import subprocess
import warnings
from pathlib import Path

import cuda
import pytest
import tensorflow as tf
from gpu_core import ROOT
from tensorflow.python.framework import kernels, op_def_registry

import tf_sparse
from tf_sparse.ops import library

built_with_cuda = pytest.mark.skipif(not library.BUILD["cuda"], reason="built without CUDA")
LIBRARY = Path(library.__file__).with_name("libtf_sparse_ops.so")


def output_of(*command):
    return subprocess.run([*command, LIBRARY], capture_output=True, text=True, check=True).stdout


@built_with_cuda
def test_every_op_of_a_step_has_a_gpu_kernel():
    devices = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.op.startswith("TfSparse"):
            devices.setdefault(kernel.op, set()).add(kernel.device_type)
    for op in ("UseHugePages", "TakeTurn", "EndTurn", "WatchTraffic", "ReadTraffic"):
        assert devices.pop(f"TfSparse{op}") == {"CPU"}
    assert devices.pop("TfSparseCudaProblem") == {"GPU"}
    # Keys are sorted out on the host, and stock ops make and search a table on a GPU.
    on_host = "Compare", "KeyOwners", "Nearest", "NoteDrawn", "Occurrences", "Reserve", "UniqueKeys"
    for op in on_host:
        assert devices.pop(f"TfSparse{op}") == {"CPU"}
    assert len(devices) == 29 and all(kinds == {"CPU", "GPU"} for kinds in devices.values())


def test_the_index_of_a_table_on_a_gpu_takes_and_gives_only_host_memory():
    """On the stand-in, a host's address would serve as a device's, and so hide a missing name."""
    text = "".join((ROOT / f"cc/ops/{name}_ops.cc").read_text() for name in ("key", "retrieval"))
    on_device = {}
    for op in re.findall(r'REGISTER_OP\("(\w+)', text):
        for kernel in kernels.get_registered_kernels_for_op(op).kernel:
            if kernel.device_type == "GPU":
                signature = op_def_registry.get(op)
                names = {arg.name for arg in (*signature.input_arg, *signature.output_arg)}
                on_device[op] = names - set(kernel.host_memory_arg)
    assert on_device.pop("TfSparseReadKeys") == {"found"}
    assert len(on_device) == 15 and not any(on_device.values())


@built_with_cuda
def test_cuda_is_linked_in_and_shares_no_symbol():
    """TensorFlow exports its own copy of the runtime, which may be of another version."""
    cuda_symbol = re.compile(r" (_*cu(?:da)?[A-Z]\w*)")
    assert "cudaLaunchKernel" in " ".join(cuda_symbol.findall(output_of("nm")))
    assert cuda_symbol.findall(output_of("nm", "--dynamic")) == []
    assert "libcuda" not in output_of("readelf", "--dynamic")


@pytest.fixture
def with_a_gpu(monkeypatch):
    """Sets why the kernels cannot run on it."""
    monkeypatch.setattr(library, "sees_gpu", lambda: True)
    monkeypatch.setattr(library, "_problems", {})
    return lambda problem: monkeypatch.setattr(library, "_cuda_problem", lambda index: problem)


def test_working_kernels_are_used(with_a_gpu):
    with_a_gpu("")
    assert library.has_kernel(tf.float32, "/GPU:0")
    assert not library.has_kernel(tf.float64, "/GPU:0") and not library.has_kernel(
        tf.float32, "/TPU:0"
    )


def test_without_them_a_gpu_gets_the_portable_form_and_one_warning(with_a_gpu):
    with_a_gpu("the driver is too old")
    chosen = []

    @tf.function(autograph=False)
    def choose():
        chosen.append(library.has_kernel(tf.float32))
        with tf.device("CPU:0"):
            chosen.append(library.has_kernel(tf.float32))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        choose.get_concrete_function()
        assert not library.has_kernel(tf.float32, "/GPU:0")
        tf_sparse.DistEmbedding(3, 2)
    assert chosen == [False, True]
    (message,) = (str(w.message) for w in caught if "the driver is too old" in str(w.message))
    assert "slower portable form" in message


def test_a_library_without_cuda_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(library.BUILD, "cuda", False)
    assert re.search("(?s)built without CUDA.*pip install", library._cuda_problem(0))


def test_an_nvcc_of_another_version_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8'\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(cuda.NoCudaError, match="not of CUDA 12 or 13"):
        cuda.find()
