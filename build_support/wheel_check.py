"""Tries the wheel in dist/ as a newcomer would, beside each TensorFlow that is named.

Each gets a fresh environment outside the checkout, with only that environment on the PATH.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Both libraries and both distributions, and for 2.22 not the release that it was compiled against.
TENSORFLOWS = ["tensorflow==2.21.*", "tensorflow-cpu==2.22.0"]


class Environment:
    def __init__(self, python: str, folder: Path) -> None:
        self.folder = folder
        self.bin = folder / "venv/bin"
        subprocess.run([python, "-m", "venv", self.bin.parent], check=True)

    def python(self, *arguments: str | Path, fails: bool = False) -> str:
        """Returns what the environment's interpreter prints."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        result = subprocess.run(
            [self.bin / "python", *arguments],
            cwd=self.folder,
            env={**variables, "PATH": str(self.bin)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if bool(result.returncode) != fails:
            raise SystemExit(f"{result.stdout}\n{arguments} ended with {result.returncode}.")
        return result.stdout

    def packages(self) -> set[str]:
        return set(self.python("-m", "pip", "list", "--format=freeze").split())


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)


def check(environment: Environment, tensorflow: str, wheel: Path) -> None:
    # Without bytecode, since little of TensorFlow is ever imported.
    environment.python("-m", "pip", "install", "--no-compile", tensorflow)
    before = environment.packages()
    start = time.perf_counter()
    environment.python("-m", "pip", "install", wheel)
    seconds = time.perf_counter() - start
    changes = sorted(environment.packages() ^ before)
    print(f"Beside {tensorflow}, pip took {seconds:.1f} s and changed: {', '.join(changes)}")
    require(not any(c.startswith("tensorflow") for c in changes), "It changed TensorFlow.")

    report = environment.python("-m", "tf_sparse")
    print(report[report.index("tf_sparse ") :])
    example = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[0]
    environment.python("-c", example)
    print("The README's example ran.\n", flush=True)


def check_refusal(environment: Environment) -> None:
    """With another version, importing must give a command that names the source in the wheel."""
    program = "import tensorflow as tf; tf.__version__ = '2.99.0'; import tf_sparse"
    message = environment.python("-c", program, fails=True)
    source = re.search(r"2\.99\.0 is installed.*--no-cache-dir (\S+)", message, re.DOTALL)
    require(source and Path(source[1]).is_file(), f"The message names no source:\n{message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tensorflows", nargs="*", default=TENSORFLOWS, help="pip's requirements")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to try it on")
    arguments = parser.parse_args()
    (wheel,) = Path("dist").resolve().glob("tf_sparse-*.whl")
    for tensorflow in arguments.tensorflows:
        with tempfile.TemporaryDirectory() as folder:
            environment = Environment(arguments.python, Path(folder))
            check(environment, tensorflow, wheel)
            check_refusal(environment)


if __name__ == "__main__":
    main()
