"""Times `inspect` on a large checkpoint of each kind of table, and measures the memory of `dump`.

The checkpoint is one table, without optimizer state. Each command runs in a process of its own, and
its time includes the import of TensorFlow. "Added" memory is the process's peak, less the peak of
`inspect --quick`, which reads no rows. A "cold" run begins with none of the files in memory.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import memory
from benchmarks.reading.table import check, save

MIB = 2**20


def command(*arguments: object) -> tuple[float, int, str]:
    """Returns the seconds, the peak memory and the output of `python -m tf_sparse ARGUMENTS`."""
    start, line = time.perf_counter(), [sys.executable, "-m", "tf_sparse", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(line)} failed.")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss, output


def drop_from_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(kind: str, folder: Path, given: argparse.Namespace) -> None:
    count, checkpoint = int(given.gib * memory.GIB) // (4 * given.width), folder / "checkpoint"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as other:
        other.apply(save, (kind, count, given.width, given.shards, checkpoint))
        size = sum(path.stat().st_size for path in checkpoint.glob("*/*")) / memory.GIB
        print(f"{kind}: {count:,} rows of {given.width} in {given.shards} shards, {size:.2f} GiB")
        seconds, bare, _ = command("inspect", checkpoint, "--quick")
        print(f"  {'inspect --quick':16}{seconds:6.1f} s  {bare / MIB:5.0f} MiB in all")

        def show(title: str, seconds: float, peak: int) -> None:
            print(f"  {title:16}{seconds:6.1f} s  {(peak - bare) / MIB:5.0f} MiB added", flush=True)

        drop_from_cache(checkpoint)
        for state in ("cold", "cached"):
            seconds, peak, output = command("inspect", checkpoint, "--json")
            assert json.loads(output)["whole"] is True
            show(f"inspect, {state}", seconds, peak)
        for suffix in given.formats:
            if kind == "fixed" or suffix != "npy":
                path = folder / f"rows.{suffix}"
                show(f"dump to .{suffix}", *command("dump", checkpoint, "users", path)[:2])
                other.apply(check, (path, count, given.width))
                path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the size of the table's rows")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--formats", nargs="+", choices=["npz", "npy", "vec"], default=["npz"])
    parser.add_argument("--folder", help="where to write; it needs twice the size")
    given = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for kind in ("fixed", "dynamic"):
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            measure(kind, Path(folder), given)


if __name__ == "__main__":
    main()
