"""Runs the CUDA kernels' own source on the host, under ASan and UBSan: see cc/gpu/grid.h.

It then plants indexing mistakes, one at a time, each of which must make the tests fail.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_core import HOST_RUNTIME, ROOT, SOURCES, TEST_SOURCES, compile_all, link

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS = [*SANITIZERS, "-O0"]  # which compiles faster than it costs to run
# A file, a piece of it, and an indexing mistake to put there.
MISTAKES = [
    ("pool.cu", "ends[bag] = i + 1", "ends[bag] = i + 2"),
    ("merge.cu", "sorted.ids[end - 1]", "sorted.ids[end]"),
]


def run(objects: list[Path], folder: Path) -> subprocess.CompletedProcess[str]:
    program = link([*SANITIZERS, *objects], folder / "gpu_test")
    return subprocess.run([program], capture_output=True, text=True, timeout=600)


def main(folder: Path) -> None:
    sources = [*SOURCES["GPU_SOURCES"], HOST_RUNTIME, *TEST_SOURCES, *SOURCES["CORE_SOURCES"]]
    objects = compile_all(sources, folder, FLAGS)
    result = run(objects, folder)
    if result.returncode != 0 or "passed, 0 failed" not in result.stdout:
        sys.exit(f"{result.stdout}{result.stderr}The kernels' tests failed.")
    for name, right, wrong in MISTAKES:
        source = (ROOT / "cc/gpu" / name).read_text()
        if source.count(right) != 1:
            sys.exit(f"{right} must occur once in {name}, for a mistake to be planted there.")
        (folder / name).write_text(source.replace(right, wrong))
        (broken,) = compile_all([folder / name], folder / "broken", FLAGS)
        planted = [broken if path.name == broken.name else path for path in objects]
        if run(planted, folder).returncode == 0:
            sys.exit(f"{wrong} in {name} went unnoticed.")
    print(f"The kernels pass, and all {len(MISTAKES)} planted mistakes were noticed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
