"""Times `top_k` beside Faiss and keras-rs, and a sampled softmax at two sizes. Needs 12 GiB."""

import argparse
import gc
import itertools
import statistics
import sys

import keras

from benchmarks.common.contender import Contender, in_turns
from benchmarks.common.workloads import SEARCHES
from benchmarks.retrieval.negatives import Trainer

SEARCHERS = {
    "`top_k`, fixed": ("on_tensorflow.live", "fixed"),
    "`top_k`, dynamic": ("on_tensorflow.live", "dynamic"),
    "Faiss": ("on_faiss.flat_index", ""),
    "keras-rs": ("on_tensorflow.brute_force", ""),
    "keras-rs under XLA": ("on_tensorflow.brute_force", "xla"),
    "an export, float32": ("on_tensorflow.served", "float32"),
    "an export, int8": ("on_tensorflow.served", "int8"),
}
SIZES = (100_000, 10_000_000)


def searches(rounds: int) -> None:
    cells = {name: [name] for name in SEARCHERS}
    for search in SEARCHES:
        contenders = {}  # in new processes, which hold no freed memory
        for name, (function, argument) in SEARCHERS.items():
            contenders[name] = Contender(sys.executable, f"retrieval.{function}")
            contenders[name].ask("prepare", argument, search)
        for name, median in in_turns(contenders, rounds).items():
            cells[name] += [f"{median:.0f}", f"{contenders[name].ask('memory') / 2**20:.0f}"]
            contenders[name].close()
    print("| |", *(f"{name}: ms | MiB |" for name in SEARCHES))
    print("|" + " --- |" * (1 + 2 * len(SEARCHES)))
    for row in cells.values():
        print("|", " | ".join(row), "|", flush=True)


def negatives(rounds: int) -> None:
    print("\n| table | `power` | 100k rows, ms | 10M rows, ms | ratio |\n|" + " --- |" * 5)
    for kind, power in itertools.product(("fixed", "dynamic"), (0, 0.75)):
        trainers = [Trainer(kind, rows, power) for rows in SIZES]
        times = [[trainer.milliseconds() for trainer in trainers] for _ in range(1 + rounds)]
        small, large = map(statistics.median, zip(*times[1:], strict=True))  # the first traces
        print(f"| {kind} | {power} | {small:.2f} | {large:.2f} | {large / small:.2f} |", flush=True)
        del trainers
        keras.utils.clear_session()
        gc.collect()


def main() -> None:
    parts = {"searches": searches, "negatives": negatives}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
