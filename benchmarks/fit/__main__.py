"""Times a whole `fit` step of several models beside PyTorch, in turns. Needs 14 GiB."""

import argparse
import sys

from benchmarks.common.contender import Contender, in_turns
from benchmarks.fit.models import MODELS, STEPS

OURS = ("fit", "grouped", "empty")
PEERS = ("sparse", "fbgemm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="one with peers.txt installed")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("Median milliseconds a step.\n")
    print("| model |", " | ".join([*OURS, *PEERS]), "| fastest peer / fit | / grouped |")
    print("|" + " --- |" * 8)
    for model in arguments.models:
        present = {task: Contender(sys.executable, "fit.on_tensorflow.ours") for task in OURS}
        present |= {p: Contender(arguments.peers_python, f"fit.on_torch.{p}") for p in PEERS}
        for task, contender in present.items():
            contender.ask("prepare", task, model)
        times = {task: ms / STEPS for task, ms in in_turns(present, arguments.rounds).items()}
        peer = min(times[task] for task in PEERS)
        cells = [f"{ms:.2f}" for ms in times.values()] + [
            f"{peer / times[t]:.1f}x" for t in OURS[:2]
        ]
        print(f"| {model} |", " | ".join(cells), "|", flush=True)
        for contender in present.values():
            contender.close()


if __name__ == "__main__":
    main()
