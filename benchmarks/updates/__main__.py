"""Times the optimizer step beside its peers and the floor, in turns. Needs about 20 GiB."""

import argparse
import sys

from benchmarks.common.contender import Contender, in_turns
from benchmarks.common.workloads import WORKLOADS

CONTENDERS = {
    "tf_sparse": "updates.on_tensorflow.ours",
    "Keras": "updates.on_tensorflow.stock_keras",
    "TF ops": "updates.on_tensorflow.stock_ops",
    "PyTorch": "updates.on_torch.pytorch",
    "FBGEMM": "updates.on_torch.fbgemm",
    "DeepSpeed": "updates.on_torch.deepspeed",
    "floor": "updates.floor.floor",
    "empty call": "updates.on_tensorflow.empty_function",
}
RULES = ("adam", "adagrad", "ftrl")
PEERS = ("Keras", "TF ops", "PyTorch", "FBGEMM", "DeepSpeed")


def takes_part(name: str, rule: str, workload: str) -> bool:
    if rule == "ftrl" or workload == "linear":  # the other libraries have no FTRL for CPUs
        suits = rule == "ftrl" and workload in ("linear", "narrow")
        return suits and name in ("tf_sparse", "Keras", "TF ops", "floor", "empty call")
    if WORKLOADS[workload].ids is None:
        return rule == "adagrad" and name in ("tf_sparse", "Keras", "PyTorch", "DeepSpeed")
    if name == "Keras":  # seconds a step, and never the fastest peer
        return workload in ("uniform", "zipf", "narrow", "small")
    return name != "DeepSpeed" and (name != "FBGEMM" or rule == "adagrad")  # it has no CPU Adam


def measure(
    contenders: dict[str, Contender], rule: str, workload: str, rounds: int
) -> dict[str, float]:
    present = {
        name: contender
        for name, contender in contenders.items()
        if takes_part(name, rule, workload)
    }
    for contender in present.values():
        contender.ask("prepare", rule, workload)
    return in_turns(present, rounds)


def row(medians: dict[str, float], names: list[str]) -> list[str]:
    ours, peers = medians["tf_sparse"], [medians[name] for name in PEERS if name in medians]
    return [
        *(f"{medians[n]:.{2 if medians[n] < 10 else 1}f}" if n in medians else "" for n in names),
        f"{min(peers) / ours:.1f}x" if peers else "",
        f"{ours / medians['floor']:.2f}x" if "floor" in medians else "",
    ]


def lookups(workloads: list[str], rounds: int) -> None:
    names = dict.fromkeys(("in fit", "stock ops", "empty call"), "on_tensorflow.lookup")
    names["floor"] = "floor.lookup_floor"
    contenders = {
        name: Contender(sys.executable, f"updates.{target}") for name, target in names.items()
    }
    print("\n| lookup |", " | ".join(names), "| in fit / floor |\n|" + " --- |" * 6)
    for workload in workloads:
        for name, contender in contenders.items():
            contender.ask("prepare", name, workload)
        medians = in_turns(contenders, rounds)
        cells = " | ".join(f"{ms:.2f}" for ms in medians.values())
        print(f"| {workload} | {cells} | {medians['in fit'] / medians['floor']:.2f}x |", flush=True)
    for contender in contenders.values():
        contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--lookups", nargs="*", choices=WORKLOADS, default=["zipf", "narrow"])
    parser.add_argument("--peers-python", help="an interpreter with peers.txt installed")
    parser.add_argument("--without", nargs="+", choices=list(CONTENDERS)[1:], default=[])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    contenders = {}
    for name, function in CONTENDERS.items():
        python = arguments.peers_python if "torch" in function else sys.executable
        if python and name not in arguments.without:
            contenders[name] = Contender(python, function)
    columns = ["workload", "rule", *contenders, "fastest peer / ours", "ours / floor"]
    print("Median milliseconds a step.\n")
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    for workload in arguments.workloads:
        for rule in arguments.rules:
            if medians := measure(contenders, rule, workload, arguments.rounds):
                print(
                    "|",
                    " | ".join([workload, rule, *row(medians, list(contenders))]),
                    "|",
                    flush=True,
                )
    for contender in contenders.values():
        contender.close()
    lookups(arguments.lookups, arguments.rounds)


if __name__ == "__main__":
    main()
