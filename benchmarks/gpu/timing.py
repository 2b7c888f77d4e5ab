"""Times the GPU core's update beside PyTorch's and the card's own copy, in turns."""

import ctypes
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.common.workloads import BATCHES, LEARNING_RATE, WORKLOADS, Workload

DISTINCT = "1M distinct rows"
SETS = {name: WORKLOADS[name] for name in ("uniform", "zipf", "narrow", "small")} | {
    DISTINCT: Workload(4_000_000, 128, 1_000_000)
}
# Its state arrays, PyTorch's class, and our hyperparameters at step t that match that.
RULES: dict[str, tuple[int, Any, Callable[[int], list[float]]]] = {
    "adam": (2, torch.optim.SparseAdam, lambda t: [0.9, 0.999, 1e-8, t]),
    "adagrad": (1, torch.optim.Adagrad, lambda t: [0, 1e-10]),
}
SCRATCH_BYTES = 1 << 28


def _contenders(
    library: ctypes.CDLL, device: str, rule: str, name: str
) -> tuple[dict[str, Callable[[int], Any]], Callable[[], float]]:
    """Their steps, and a function that says how far their tables are apart."""
    workload, (slots, peer_class, hyperparameters) = SETS[name], RULES[rule]
    batches = workload.id_batches()
    if name == DISTINCT:
        batches = [
            np.random.default_rng(i).permutation(workload.rows)[: workload.ids]
            for i in range(BATCHES)
        ]
    ids = [torch.from_numpy(batch).to(device) for batch in batches]
    # Of one sign: an adaptive rule would turn the rounding of a sum near zero into a whole step.
    values = [torch.rand(len(batch), workload.width, device=device) / 100 + 0.001 for batch in ids]
    theirs = torch.nn.Parameter(torch.rand(workload.rows, workload.width, device=device))
    arrays = [theirs.detach().clone(), *(torch.zeros_like(theirs) for _ in range(slots))]
    optimizer = peer_class([theirs], lr=LEARNING_RATE)
    scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
    status = torch.empty(3, dtype=torch.int64, pin_memory=device == "cuda")
    source = torch.empty(SCRATCH_BYTES * 4, dtype=torch.uint8, device=device)
    copied = torch.empty_like(source)
    steps = 0

    def address(tensor: Any) -> ctypes.c_void_p:
        return ctypes.c_void_p(tensor.data_ptr())

    def ours(batch: int) -> None:
        nonlocal steps
        steps += 1
        failed = library.step(
            rule.encode(),
            ctypes.c_double(LEARNING_RATE),
            (ctypes.c_double * 4)(*hyperparameters(steps)),
            (ctypes.c_void_p * len(arrays))(*map(address, arrays)),
            *map(ctypes.c_int64, theirs.shape),
            address(ids[batch]),
            ctypes.c_int64(len(ids[batch])),
            address(values[batch]),
            address(scratch),
            ctypes.c_int64(SCRATCH_BYTES),
            address(status),
            None,  # the default stream, which is PyTorch's
        )
        if failed:
            raise SystemExit("The update could not be enqueued.")

    def pytorch(batch: int) -> None:
        theirs.grad = torch.sparse_coo_tensor(
            ids[batch][None], values[batch], theirs.shape, check_invariants=False
        )
        optimizer.step()

    contenders = {"ours": ours, "PyTorch": pytorch, "copy": lambda _: copied.copy_(source)}
    return contenders, lambda: float((arrays[0] - theirs.detach()).abs().max())


def report(library: ctypes.CDLL, device: str, rounds: int) -> None:
    """Each step is timed from the host, until the device has finished it."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    card = torch.cuda.get_device_name() if device == "cuda" else "the host"
    print(f"\nMedian milliseconds a step on {card}, with PyTorch {torch.__version__}.\n")
    columns = "workload | rule | tf_sparse | PyTorch | ratio | of copy bandwidth | tables differ by"
    print(f"| {columns} |\n|" + " --- |" * 7)
    for name, workload in SETS.items():
        for rule, (slots, _, _) in RULES.items():
            contenders, difference = _contenders(library, device, rule, name)
            times: dict[str, list[float]] = {contender: [] for contender in contenders}
            for _ in range(rounds):
                for contender, step in contenders.items():
                    for batch in range(BATCHES):
                        wait()
                        start = time.perf_counter()
                        step(batch)
                        wait()
                        times[contender].append(1000 * (time.perf_counter() - start))
            ours, theirs, copy = map(statistics.median, times.values())
            # The gradient is read, and the table and its state are read and written.
            moved = (workload.ids or 0) * workload.width * 4 * (3 + 2 * slots)
            share = (
                f"{moved / ours / (2 * 4 * SCRATCH_BYTES / copy):.0%}" if name == DISTINCT else ""
            )
            cells = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}x | {share}"
            print(f"| {name} | {rule} | {cells} | {difference():.0e} |", flush=True)
            del contenders, difference, step
