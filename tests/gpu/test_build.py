"""What can be checked of a build with CUDA, and of the choice of back end, without a GPU."""

import re
import subprocess
import warnings
from pathlib import Path

import cuda
import pytest
import tensorflow as tf
from gpu_core import ROOT
from tensorflow.python.framework import kernels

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
    for op in ("UseHugePages", "TakeTurn", "EndTurn"):
        assert devices.pop(f"TfSparse{op}") == {"CPU"}
    assert devices.pop("TfSparseCudaProblem") == {"GPU"}
    # A dynamic table lives on the host, and stock ops search a table on a GPU.
    for file in ("key_ops.cc", "retrieval_ops.cc"):
        for op in re.findall(r'REGISTER_OP\("(\w+)', (ROOT / "cc/ops" / file).read_text()):
            assert devices.pop(op) == {"CPU"}
    assert len(devices) == 13 and all(kinds == {"CPU", "GPU"} for kinds in devices.values())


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
    library.cuda_works.cache_clear()
    yield lambda problem: monkeypatch.setattr(library, "_cuda_problem", lambda: problem)
    library.cuda_works.cache_clear()


def test_working_kernels_are_used_and_turn_xla_off(with_a_gpu):
    with_a_gpu("")
    assert library.has_kernel(tf.float32, "/GPU:0")
    assert not library.has_kernel(tf.float64, "/GPU:0") and not library.has_kernel(
        tf.float32, "/TPU:0"
    )
    assert not tf_sparse.DistEmbedding(3, 2).supports_jit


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
        assert not tf_sparse.DistEmbedding(3, 2).supports_jit  # XLA would let a bad id pass
    assert chosen == [False, True]
    (message,) = (str(w.message) for w in caught if "the driver is too old" in str(w.message))
    assert "slower portable form" in message
    assert not tf_sparse.DistEmbedding(3, 2, placement="host").supports_jit


def test_a_library_without_cuda_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(library.BUILD, "cuda", False)
    assert re.search("(?s)built without CUDA.*pip install", library._cuda_problem())


def test_an_nvcc_of_another_version_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8'\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(cuda.NoCudaError, match="not of CUDA 12 or 13"):
        cuda.find()
