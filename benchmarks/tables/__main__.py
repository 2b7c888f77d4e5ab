"""Times many tables and a whole click model beside FBGEMM and Keras, in turns. Needs 18 GiB."""

import argparse
import itertools
import sys

from benchmarks.common.contender import Contender, in_turns

OURS, FBGEMM = "tables.on_tensorflow.ours", "tables.on_torch.fbgemm"
# What is timed, and beside whom. In "dlrm_tuned" PyTorch gets our example's hand-written gradient.
TASKS = {
    "lookup": FBGEMM,
    "adagrad": FBGEMM,
    "row_wise": FBGEMM,
    "dlrm": FBGEMM,
    "dlrm_tuned": FBGEMM,
    "dlrm_keras": "tables.on_tensorflow.stock_keras",
}


def beside_peers(arguments: argparse.Namespace) -> None:
    print("| ids | task | tf_sparse | peer | ratio |\n|" + " --- |" * 5)
    for workload, task in itertools.product(arguments.workloads, arguments.tasks):
        python = arguments.peers_python if TASKS[task] == FBGEMM else sys.executable
        pair = {"ours": Contender(sys.executable, OURS), "peer": Contender(python, TASKS[task])}
        for contender in pair.values():
            contender.ask("prepare", task, workload)
        ours, peer = in_turns(pair, arguments.rounds).values()
        print(f"| {workload} | {task} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f}x |", flush=True)
        for contender in pair.values():
            contender.close()


def growth(rounds: int) -> None:
    print(
        "\n| ids | first call, 26 tables | 260 | ratio | step, 26 | 260 | ratio |\n|" + " --- |" * 7
    )
    for workload in ("single", "bags"):
        contenders = {f"{count} {workload}": Contender(sys.executable, OURS) for count in (26, 260)}
        first_calls = [
            contender.ask("prepare", "adagrad", name)[0] for name, contender in contenders.items()
        ]
        cells = [workload]
        for few, many in (first_calls, in_turns(contenders, rounds).values()):
            cells += [f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}x"]
        print("|", " | ".join(cells), "|", flush=True)
        for contender in contenders.values():
            contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers-python", required=True, help="an interpreter with peers.txt installed"
    )
    parser.add_argument(
        "--workloads", nargs="*", choices=["single", "bags"], default=["single", "bags"]
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--without-growth", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("Median milliseconds.\n")
    beside_peers(arguments)
    if not arguments.without_growth:
        growth(arguments.rounds)


if __name__ == "__main__":
    main()
