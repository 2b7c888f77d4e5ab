"""Times a whole `fit` step with and without `skip_non_finite`, in turns, on sound gradients."""

import argparse
import statistics

import keras

import tf_sparse
from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_RATE
from benchmarks.fit.models import MODELS, Model
from benchmarks.fit.on_tensorflow import build, dataset
from tf_sparse.optimizers.state import state_of

STEPS = 40  # that are timed together: one epoch of `fit`


def step_times(model: Model, rounds: int, steps_per_execution: int) -> dict[bool, list[float]]:
    """Returns a step's milliseconds in each round, by whether it has the option.

    The sides share their tables and their optimizer, since where those lie in memory can change a
    step by more than the option does. So each is traced with the option put on or off.
    """
    network, data = build(model), dataset(model)
    sides = {skips: keras.Model(network.input, network.output) for skips in (False, True)}
    optimizer = tf_sparse.SparseAdagrad(LEARNING_RATE, skip_non_finite=True)
    skipping = state_of(optimizer).skipping
    for side in sides.values():
        side.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    times: dict[bool, list[float]] = {skips: [] for skips in sides}
    for number in range(1 + rounds):  # the first traces
        for skips in sorted(sides, reverse=number % 2 == 1):
            watch, state_of(optimizer).skipping = Stopwatch(), skipping if skips else None
            sides[skips].fit(
                data, steps_per_epoch=STEPS, verbose=0, shuffle=False, callbacks=[watch]
            )
            times[skips].append(watch.milliseconds)
    assert skipping and int(skipping.count) == 0, "A skipped step would flatter the option."
    return {skips: samples[1:] for skips, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [name for name in MODELS if "resized" not in name]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=default)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps-per-execution", type=int, default=1)
    arguments = parser.parse_args()
    print("Median milliseconds a step, and the quartiles of the rounds' ratios.\n")
    print("| model | without | with skip_non_finite | ratio | lower | upper |")
    print("|" + " --- |" * 6)
    for name in arguments.models:
        times = step_times(MODELS[name], arguments.rounds, arguments.steps_per_execution)
        ratios = [on / off for off, on in zip(times[False], times[True], strict=True)]
        lower, median, upper = statistics.quantiles(ratios)
        cells = [f"{statistics.median(samples):.2f}" for samples in times.values()]
        cells += [f"{ratio:.3f}" for ratio in (median, lower, upper)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
