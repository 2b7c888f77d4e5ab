"""Times a whole `fit` step with and without `TableMonitor`, in turns, and each of its reports."""

import argparse
import statistics
import tempfile
from typing import Any

import numpy as np

import tf_sparse
from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_RATE
from benchmarks.fit.models import MODELS, Model
from benchmarks.fit.on_tensorflow import build, dataset

STEPS = 40  # that are timed together
EPOCH = 1000  # the steps over which a report's time is spread


def full_dynamic_table(capacity: int, width: int) -> tf_sparse.DynamicEmbedding:
    layer = tf_sparse.DynamicEmbedding(capacity, width)
    layer.set_rows(np.arange(capacity), np.broadcast_to(np.float32(0.01), (capacity, width)))
    return layer


def _larger(model: Model) -> Model:
    return model.resized(8, model.width, model.batch)


CASES: dict[str, tuple[Model, Any]] = {
    **{name: (m, tf_sparse.DistEmbedding) for name, m in MODELS.items() if "resized" not in name},
    "factorisation, 8 times the rows": (_larger(MODELS["factorisation"]), tf_sparse.DistEmbedding),
    "dynamic": (MODELS["factorisation"], full_dynamic_table),
    "dynamic, 8 times the rows": (_larger(MODELS["factorisation"]), full_dynamic_table),
}


def measure(model: Model, embedding: Any, rounds: int, folder: str) -> tuple[float, float, float]:
    """Returns the medians of a plain step, of a counted step over that, and of a report."""
    network, data = build(model, embedding=embedding), dataset(model)
    network.compile(tf_sparse.SparseAdagrad(LEARNING_RATE), "mse")
    steps: dict[bool, list[float]] = {False: [], True: []}
    reports = []
    for number in range(1 + rounds):  # the first traces
        for is_monitored in sorted(steps, reverse=number % 2 == 1):
            before, after = Stopwatch(), Stopwatch()
            monitors = [tf_sparse.callbacks.TableMonitor(folder)] * is_monitored
            callbacks = [before, *monitors, after]
            network.fit(data, steps_per_epoch=STEPS, verbose=0, shuffle=False, callbacks=callbacks)
            steps[is_monitored].append(before.milliseconds)
            reports += [(after.milliseconds - before.milliseconds) * STEPS] * is_monitored
    ratios = [on / off for off, on in zip(steps[False], steps[True], strict=True)]
    plain, ratio, report = (statistics.median(x[1:]) for x in (steps[False], ratios, reports))
    return plain, ratio, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    print(
        f"| model | step, ms | with counting | report, ms | in all, for {EPOCH:,} steps an epoch |"
    )
    print("|" + " --- |" * 5)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            plain, ratio, report = measure(*CASES[name], arguments.rounds, folder)
        total = ratio + report / (EPOCH * plain)
        print(f"| {name} | {plain:.2f} | {ratio:.3f} | {report:.1f} | {total:.3f} |", flush=True)


if __name__ == "__main__":
    main()
