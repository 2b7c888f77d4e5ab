"""One contender's process. It answers steps.py with milliseconds a step, or with an error."""

import gc
import importlib
import json
import sys
import traceback
from typing import Any

from benchmarks.common import task
from benchmarks.gpu.part import Settings
from benchmarks.gpu.timing.models import Timed


def serve(on_torch: bool, settings: dict[str, Any], options: dict[str, Any]) -> None:
    module = importlib.import_module(f"benchmarks.gpu.timing.on_{'torch' if on_torch else 'keras'}")
    prepare = module.start(Settings(**settings), **options)
    run: Any = None
    for command, steps, *model in task.requests():
        if command == "prepare":
            run = None
            gc.collect()  # which frees the last model's tables
            run = prepare(Timed(**model[0]))
        task.answer(1000 * run(steps))


if __name__ == "__main__":
    try:
        serve(*json.loads(sys.argv[1]))
    except Exception:
        task.answer(traceback.format_exc())
