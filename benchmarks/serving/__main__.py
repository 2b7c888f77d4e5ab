"""Measures exports, change files and serving, on a 2 GiB table. Needs 14 GiB, and 8 GiB of disk."""

import argparse
import subprocess
import sys

PARTS = {
    "memory": [["writing", "peak_memory", kind] for kind in ("plain", "updatable")],
    "changes": [["writing", "changes"]],
    "tracking": [["writing", "tracking"]],
    "tables": [["writing", "many_tables", kind] for kind in ("single", "bags")],
    "latency": [["latency"]],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        for module, *case in PARTS[part]:
            command = [sys.executable, "-m", f"benchmarks.serving.{module}", *case]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
