"""Checks and times tf_sparse on a card. plan.py lists the parts, and runner.py runs them."""

import sys

from gpu_core import ROOT

# The models that are checked, and the stand-in devices, are those of the tests.
sys.path.insert(0, str(ROOT / "tests/support"))

# A source folder without a compiled library would hide the package that pip has installed.
if not (ROOT / "tf_sparse/ops/build.json").exists():
    sys.path[:] = [folder for folder in sys.path if folder not in ("", str(ROOT))]
