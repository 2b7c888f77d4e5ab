"""The CUDA kernels' own source, compiled to run its grids on the host: see cc/gpu/grid.h."""

import subprocess

from gpu_core import HOST_RUNTIME, ROOT, SOURCES, TEST_SOURCES, compile_all, link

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
