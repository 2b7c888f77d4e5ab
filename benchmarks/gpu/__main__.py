"""Checks tf_sparse on this machine's GPU, times it, and writes a report to attach to a bug.

The kernels' parts need nvcc and NumPy, and the models' parts need an installed tf_sparse. PyTorch
and compute-sanitizer are used if they are there. The exit status is 1 if a check failed, and 2 if
none could run or the command was interrupted.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

from gpu_core import ROOT

from benchmarks.gpu import plan
from benchmarks.gpu.part import FAILED, PASSED, Settings
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import DYING_SECONDS, OUT_OF_TIME, Runner

# A check counts as hung after this share of the budget, or after these seconds if they are more.
PATIENCE, LEAST_PATIENCE = 0.15, 90
STAND_IN = (
    "**No card was used, and the timings mean nothing.** The kernels were built for the host, "
    "TensorFlow ran on stand-in devices in host memory, and the sizes were small. These need a "
    "card, and were not run: XLA, compute-sanitizer, the profiler, and a whole model beyond 2^31 "
    "elements. The kernels alone do cross that size here, in address space that stays untouched."
)


def parse_arguments() -> argparse.Namespace:
    parts = (
        f"  {name:15}{part.about.split('. ')[0].rstrip('.')}." for name, part in plan.PARTS.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="\n".join(["parts:", *parts]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--report",
        type=Path,
        default=ROOT / "build/gpu/report.md",
        help="default: build/gpu/report.md",
    )
    add("--folder", type=Path, default=ROOT / "build/gpu", help="to build in (default: build/gpu)")
    add("--minutes", type=float, default=10, help="the most that it may take (default: 10)")
    names = list(plan.PARTS)
    add("--parts", nargs="+", choices=names, default=names, metavar="PART", help="default: all")
    add("--brief", action="store_true", help="checks and times only a few of the models")
    add("--rounds", type=int, default=3, help="of each timing (default: 3)")
    add("--peers-python", help="an interpreter that has PyTorch, if this one does not")
    add("--stand-in", action="store_true", help="runs without a card, at small sizes")
    arguments = parser.parse_args()
    if not (arguments.minutes > 0 and arguments.rounds > 0):
        parser.error("--minutes and --rounds must be positive")
    if arguments.peers_python:
        if not (found := shutil.which(arguments.peers_python)):
            parser.error(f"--peers-python: {arguments.peers_python} is not a program")
        arguments.peers_python = os.path.abspath(found)
    return arguments


def verdict(report: Report, interrupted: bool) -> tuple[str, int]:
    """Returns a sentence, and the exit status."""
    if report.counts()[FAILED]:
        return "A check failed.", 1
    if interrupted:
        return "The command was interrupted.", 2
    for result in report.results.get(plan.CARD, []):
        if result.status != PASSED:
            return f"Nothing was checked. {result.text}", 2
    is_late = any(OUT_OF_TIME in r.text for results in report.results.values() for r in results)
    late = " Some did not fit in the time: raise --minutes, or choose --parts." * is_late
    if not report.counts(set(report.results) - set(plan.PREPARATIONS))[PASSED]:
        return f"No check could run.{late}", 2
    return f"Every check that ran passed.{late}", 0


def main() -> int:
    start, arguments = time.monotonic(), parse_arguments()
    budget, stages = 60 * arguments.minutes, plan.stages(arguments.parts)
    has_torch = importlib.util.find_spec("torch") is not None
    settings = Settings(
        str(arguments.folder.resolve()),
        arguments.stand_in,
        arguments.brief,
        arguments.rounds,
        arguments.peers_python or (sys.executable if has_torch else None),
        max(PATIENCE * budget, LEAST_PATIENCE),
    )
    preface = [f"The command was `python -m benchmarks.gpu {shlex.join(sys.argv[1:])}`."]
    preface += [STAND_IN] * arguments.stand_in
    try:
        report = Report(arguments.report, [p for stage in stages for p in stage.parts], preface)
    except OSError as error:
        print(f"The report cannot be written: {error}", file=sys.stderr)
        return 2
    runner = Runner(settings, report.record)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.interrupted.set())
    runner.run(stages, start + budget - 2 * DYING_SECONDS)
    sentence, status = verdict(report, runner.interrupted.is_set())
    report.write(sentence)
    if arguments.stand_in:
        print(f"\n{STAND_IN}")
    print(f"\n{sentence} {report.summary()}\nThe report is {report.path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
