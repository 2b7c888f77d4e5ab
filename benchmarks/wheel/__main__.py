"""Times the wheel's kernels beside those of this interpreter's build from source, in turns."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common.contender import Contender, in_turns

ROOT = Path(__file__).resolve().parents[2]
# Each has the step of another benchmark, and that step's two arguments.
CASES = {
    "Adam's update": ("updates.on_tensorflow.ours", "adam", "zipf"),
    "lookup and update of raw keys": ("dynamic.ours.keyed", "adagrad", "zipf"),
    "lookup and update of 26 pooled tables": ("tables.on_tensorflow.ours", "adagrad", "26 bags"),
}
DESCRIBE = """
import tensorflow as tf
from tf_sparse.ops.installation import IS_WHEEL
print("wheel" if IS_WHEEL else "source", tf.__version__)
"""


def compare(pythons: dict[str, str], rounds: int) -> None:
    for name, python in pythons.items():
        kind, version = subprocess.check_output([python, "-c", DESCRIBE], text=True).split()
        if kind != name:
            raise SystemExit(f"{python} must have the {name} build, but has the {kind} build.")
        print(f"The {name} build runs on TensorFlow {version}.")
    print("\nMedian milliseconds a step.\n\n| step | source | wheel | wheel / source |")
    print("|" + " --- |" * 4)
    for case, (step, *arguments) in CASES.items():
        contenders = {name: Contender(python, step) for name, python in pythons.items()}
        for contender in contenders.values():
            contender.ask("prepare", *arguments)
        source, wheel = in_turns(contenders, rounds).values()
        print(f"| {case} | {source:.2f} | {wheel:.2f} | {wheel / source:.2f} |", flush=True)
        for contender in contenders.values():
            contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel-python", required=True, help="an interpreter with the wheel")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    pythons = {"source": sys.executable, "wheel": os.path.abspath(arguments.wheel_python)}

    # In the source folder, both interpreters would import its tf_sparse and not their own.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("benchmarks", "build_support", "examples"):
            Path(name).symlink_to(ROOT / name)
        compare(pythons, arguments.rounds)


if __name__ == "__main__":
    main()
