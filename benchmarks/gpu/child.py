"""Runs one part, and appends its news to a file as lines of JSON. runner.py starts it.

It ends at the first failure, after which the process's CUDA context may be unusable. The runner
starts it again for the remaining checks.
"""

import dataclasses
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from benchmarks.gpu.part import FAILED, NOT_RUN, PASSED, FailedError, NotRunError, Result, Settings

STARTING = "starting"


def attempt(name: str, check: Callable[[], Any]) -> Result:
    start, status, text, figures = time.monotonic(), PASSED, "", dict[str, str]()
    try:
        returned = check()
        text, figures = ("", returned) if isinstance(returned, dict) else (returned or "", {})
    except NotRunError as error:
        status, text = NOT_RUN, str(error)
    except FailedError as error:
        status, text, figures = FAILED, str(error), error.figures
    except Exception:
        status, text = FAILED, traceback.format_exc()
    return Result(name, status, text, figures, time.monotonic() - start)


def main(function: str, settings: dict[str, Any], done: list[str], path: str) -> None:
    checks = {}

    def tell(**news: Any) -> None:
        with open(path, "a") as file:
            file.write(json.dumps(news) + "\n")

    def start() -> None:
        module, name = function.rsplit(".", 1)
        try:
            checks.update(getattr(importlib.import_module(module), name)(Settings(**settings)))
        except ImportError as error:
            raise NotRunError(f"It needs a package that cannot be imported: {error}") from None

    if (result := attempt(STARTING, start)).status != PASSED:
        tell(result=dataclasses.asdict(result))
        return
    remaining = [name for name in checks if name not in done]
    tell(planned=remaining)
    for name in remaining:
        tell(result=dataclasses.asdict(result := attempt(name, checks[name])))
        if result.status == FAILED:
            return


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # Freeing TensorFlow's graphs takes seconds.
