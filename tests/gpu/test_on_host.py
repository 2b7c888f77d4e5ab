"""The CUDA kernels' own source, compiled to run its grids on the host: see cc/gpu/grid.h."""

import os
import subprocess

import tensorflow as tf
from gpu_core import HOST_RUNTIME, ROOT, SOURCES, TEST_SOURCES, compile_all, link
from helpers import run_python

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# A file, a piece of it, and an indexing mistake to put there.
MISTAKES = [
    ("pool.cu", "starts[group.index + 1]", "starts[group.index + 1] + 1"),
    ("merge.cu", "sorted.ids[end - 1]", "sorted.ids[end]"),
]


def test_kernels_pass_under_sanitizers_and_planted_mistakes_fail(tmp_path):
    flags = [*SANITIZERS, "-O0"]  # which compiles faster than it costs to run
    sources = [*SOURCES["GPU_SOURCES"], HOST_RUNTIME, *TEST_SOURCES, *SOURCES["CORE_SOURCES"]]
    objects = compile_all(sources, tmp_path, flags)

    def run(own):
        program = link([*SANITIZERS, *own], tmp_path / "gpu_test")
        return subprocess.run([program], capture_output=True, text=True, timeout=600)

    result = run(objects)
    assert result.returncode == 0 and "passed, 0 failed" in result.stdout, result.stderr
    for name, right, wrong in MISTAKES:
        source = (ROOT / "cc/gpu" / name).read_text()
        assert source.count(right) == 1
        (tmp_path / name).write_text(source.replace(right, wrong))
        (broken,) = compile_all([tmp_path / name], tmp_path / "broken", flags)
        result = run([broken if path.name == broken.name else path for path in objects])
        assert result.returncode != 0, f"{wrong} in {name} went unnoticed"


def test_op_kernels_pass_the_ops_own_tests(tmp_path):
    """They stand in for the CPU's, so their checks, locks and waiting thread run too."""
    flags = ["-O1", "-w", '-DTF_SPARSE_GPU_DEVICE="CPU"', *tf.sysconfig.get_compile_flags()]
    sources = [*SOURCES["GPU_OP_SOURCES"], *SOURCES["GPU_SOURCES"], HOST_RUNTIME]
    objects = compile_all(sources, tmp_path, [f for f in flags if "std=" not in f])
    library = link(["-shared", *objects, *tf.sysconfig.get_link_flags()], tmp_path / "kernels.so")
    files = [
        "ops/test_contract.py",
        "ops/test_kernels.py",
        "ops/test_merge.py",
        "layers/test_pooling.py",
    ]
    skipped = [
        "portable",
        "xla",
        "avx",
        "baseline",
        "stock",
        "thread_count",
        "float64",
        "shape_function",
    ]
    run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            *(ROOT / "tests" / file for file in files),
        ),
        *("-k", f"not ({' or '.join(skipped)})"),
        env={**os.environ, "GPU_KERNELS_ON_HOST": str(library)},
        cwd=ROOT,
    )
