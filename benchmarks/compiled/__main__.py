"""Times a whole `fit` step with and without `jit_compile`, beside stock Keras's, in turns."""

import argparse
import statistics
import time

import keras

import tf_sparse
from benchmarks.common.contender import REST_SECONDS
from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_RATE
from benchmarks.compiled.models import NETWORKS, Network
from benchmarks.fit.on_tensorflow import repeated

SIDES = {
    "ours": (tf_sparse.DistEmbedding, tf_sparse.SparseAdagrad),
    "stock Keras": (keras.layers.Embedding, keras.optimizers.Adagrad),
}
STEPS = 10  # that are timed together: one epoch of `fit`


def median_steps(network: Network, rounds: int) -> dict[tuple[str, bool], float]:
    """Returns the milliseconds of a step for each side, without and with `jit_compile`."""
    data = repeated(network.batches())
    models = {}
    for side, (embedding, optimizer) in SIDES.items():
        for jit in (False, True):
            models[side, jit] = model = network.build(embedding)
            model.compile(optimizer(LEARNING_RATE), "mse", jit_compile=jit)
    times: dict[tuple[str, bool], list[float]] = {key: [] for key in models}
    for _ in range(1 + rounds):  # the first traces and compiles
        for key, model in models.items():
            time.sleep(REST_SECONDS)
            watch = Stopwatch()
            model.fit(data, steps_per_epoch=STEPS, verbose=0, shuffle=False, callbacks=[watch])
            times[key].append(watch.milliseconds)
    return {key: statistics.median(samples[1:]) for key, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("Median milliseconds a step.\n")
    print("| model |", " | ".join(f"{side} | with jit_compile | gain" for side in SIDES), "|")
    print("|" + " --- |" * (1 + 3 * len(SIDES)))
    for name in arguments.models:
        times = median_steps(NETWORKS[name], arguments.rounds)
        pairs = [(times[side, False], times[side, True]) for side in SIDES]
        cells = [f"{plain:.1f} | {jit:.1f} | {plain / jit:.2f}x" for plain, jit in pairs]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
