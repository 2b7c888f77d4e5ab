"""Times dynamic tables beside TFRA and a fixed table, and measures their memory. Needs 18 GiB."""

import argparse
import subprocess
import sys

from benchmarks.common.contender import Contender, in_turns

# Each group takes turns by itself, and is compared with its first.
GROUPS = {
    "peers": ["ours.keyed", "ours.plain", "tfra.keyed"],
    "churn": ["ours.keyed", "ours.churn", "ours.churn_lfu"],
    "patterns": ["ours.keyed", "ours.sequential", "ours.strided"],
}
GROWTH = [["pauses"], ["per_key", "lru"], ["per_key", "lfu"], ["nearly_empty"], ["stream"]]


def compare(names: list[str], tfra_python: str | None, rounds: int) -> None:
    pythons = {name: tfra_python if name.startswith("tfra") else sys.executable for name in names}
    for rule in ("adam", "adagrad"):
        present = {
            name: Contender(python, f"dynamic.{name}") for name, python in pythons.items() if python
        }
        for contender in present.values():
            contender.ask("prepare", rule, "zipf")
        medians = in_turns(present, rounds)
        cells = (
            f"{name} {ms:.1f} ms ({ms / medians[names[0]]:.2f}x)" for name, ms in medians.items()
        )
        print(f"{rule}: {', '.join(cells)}", flush=True)
        for contender in present.values():
            contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*GROUPS, "growth"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tfra-python", help="an interpreter with dynamic/tfra.txt installed")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part in GROUPS:
            compare(GROUPS[part], arguments.tfra_python, arguments.rounds)
        for case in GROWTH if part == "growth" else []:
            subprocess.run([sys.executable, "-m", "benchmarks.dynamic.growth", *case], check=True)


if __name__ == "__main__":
    main()
