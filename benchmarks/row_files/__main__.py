"""Measures the time of `export_rows` and `import_rows`, and the memory that they add to the table.

Each runs in a new process. An export adds the peak during it, less the memory before it. An import
adds its process's peak, less that of one which only makes such a table and fills it in small steps.
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path

from benchmarks.common import memory
from benchmarks.row_files.table import Case, exported, imported

MIB = 2**20
FORMATS, KINDS = ["parquet", "npz", "npy", "vec"], ["fixed", "keys", "strings"]


def row_bytes(suffix: str, kind: str, width: int) -> float:
    """Returns about how much of the file a row takes."""
    if suffix == "vec":
        return 13.3 * width + (7 if kind == "fixed" else 19)
    if kind == "fixed":  # Parquet compresses ascending ids
        return 4 * width + {"npy": 0, "parquet": 4, "npz": 8}[suffix]
    return 4 * width + (19 if kind == "strings" else 8)


def measure(case: Case) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as other:
        table, written = other.apply(exported, [case])
        read = other.apply(imported, [case, table])
    assert read.sample == written.sample, "The imported rows are not those that were exported."
    size = case.path.stat().st_size / memory.GIB
    line = f"{case.kind:8}{case.path.suffix:9}{case.rows:12,} rows {size:5.2f} GiB"
    for title, figures in ("export", written), ("import", read):
        line += f"   {title} {figures.seconds:5.1f} s {figures.added / MIB:4.0f} MiB added"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="the size of each file, roughly")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:2])
    parser.add_argument("--folder", help="where to write the files, one at a time")
    given = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for kind in given.kinds:
        for suffix in (suffix for suffix in given.formats if kind == "fixed" or suffix != "npy"):
            count = int(given.gib * memory.GIB / row_bytes(suffix, kind, given.width))
            with tempfile.TemporaryDirectory(dir=given.folder) as folder:
                measure(Case(kind, count, given.width, Path(folder, f"rows.{suffix}")))


if __name__ == "__main__":
    main()
