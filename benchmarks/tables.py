"""Times many tables and a whole click model beside FBGEMM and Keras, in turns. Needs 22 GiB."""

import argparse
import sys

from contender import Contender, in_turns

OURS, FBGEMM, KERAS = (
    "tables_tensorflow.ours",
    "tables_torch.fbgemm",
    "tables_tensorflow.stock_keras",
)
TASKS = ("lookup", "adagrad", "row_wise", "dlrm")


def beside_peers(arguments: argparse.Namespace) -> None:
    print("| ids | task | tf_sparse | FBGEMM | ratio | Keras | ratio |\n|" + " --- |" * 7)
    for workload in arguments.workloads:
        for task in arguments.tasks:
            contenders = {OURS: Contender(sys.executable, OURS)}
            if arguments.peers_python:
                contenders[FBGEMM] = Contender(arguments.peers_python, FBGEMM)
            if task == "dlrm" and not arguments.without_keras:
                contenders[KERAS] = Contender(sys.executable, KERAS)
            for contender in contenders.values():
                contender.ask("prepare", task, workload)
            medians = in_turns(contenders, arguments.rounds)
            cells = [workload, task, f"{medians[OURS]:.1f}"]
            for peer in (medians.get(FBGEMM), medians.get(KERAS)):
                cells += [f"{peer:.1f}", f"{peer / medians[OURS]:.2f}x"] if peer else ["", ""]
            print("|", " | ".join(cells), "|", flush=True)
            for contender in contenders.values():
                contender.close()


def growth(rounds: int) -> None:
    print(
        "\n| ids | first call, 26 tables | 260 | ratio | step, 26 | 260 | ratio |\n|" + " --- |" * 7
    )
    for workload in ("single", "bags"):
        contenders = {f"{count} {workload}": Contender(sys.executable, OURS) for count in (26, 260)}
        first_calls = [own.ask("prepare", "adagrad", name)[0] for name, own in contenders.items()]
        cells = [workload]
        for few, many in (first_calls, in_turns(contenders, rounds).values()):
            cells += [f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}x"]
        print("|", " | ".join(cells), "|", flush=True)
        for contender in contenders.values():
            contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", help="an interpreter with peers.txt installed")
    parser.add_argument(
        "--workloads", nargs="*", choices=["single", "bags"], default=["single", "bags"]
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--without-keras", action="store_true")
    parser.add_argument("--without-growth", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("Median milliseconds.\n")
    beside_peers(arguments)
    if not arguments.without_growth:
        growth(arguments.rounds)


if __name__ == "__main__":
    main()
