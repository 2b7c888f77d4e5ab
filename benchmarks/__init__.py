"""Each folder but `common` is a benchmark: run `python -m benchmarks.NAME` in the source folder."""

import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "build_support")]
