"""Times our kernels beside PyTorch's, and splits their time by launch with its profiler."""

import collections
import gc
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.common.workloads import BATCHES, LEARNING_RATE
from benchmarks.gpu.core import Array, Core
from benchmarks.gpu.part import Checks, FailedError, Figures, NotRunError, Settings
from benchmarks.gpu.timing.calls import BLOCK_ROWS, CALLS, WITH_PEERS, Call, Step, medians

PEERS = {"adam": torch.optim.SparseAdam, "adagrad": torch.optim.Adagrad}
# PyTorch holds the same arrays again, and makes temporaries.
COPIES = 2.2
TOLERANCE = LEARNING_RATE / 100  # An update moves a weight by about the learning rate.
PIECE_ROWS = 1 << 18


def _device(settings: Settings) -> str:
    if not (settings.stand_in or torch.cuda.is_available()):
        raise NotRunError(f"PyTorch {torch.__version__} sees no card.")
    return "cpu" if settings.stand_in else "cuda"


def _peer(call: Call, device: str) -> tuple[Step, Callable[[], float]]:
    """Returns PyTorch's step on the same inputs, and a function that says how far ours is off."""

    def copy_of(tiled: Array) -> Any:
        block = torch.from_numpy(tiled.read(0, BLOCK_ROWS)).to(device)
        return block[torch.arange(len(tiled), device=device) % BLOCK_ROWS]

    def difference(ours: Array, theirs: Any) -> float:
        def in_piece(start: int) -> float:
            piece = torch.from_numpy(ours.read(start, PIECE_ROWS)).to(device)
            return float((piece - theirs[start : start + PIECE_ROWS]).abs().max())

        return float(np.max([in_piece(start) for start in range(0, len(ours), PIECE_ROWS)]))

    ids, weights = [torch.from_numpy(b).to(device) for b in call.batches], call.table.arrays[0]
    table = copy_of(weights)
    if call.work not in PEERS:

        def look_up(batch: int) -> Any:
            bags, pool = ids[batch].view(-1, call.bag), torch.nn.functional.embedding_bag
            return table[ids[batch]] if call.bag == 1 else pool(bags, table, mode="sum")

        return look_up, lambda: difference(call.sums, look_up(BATCHES - 1))

    values, table = list(map(copy_of, call.values)), torch.nn.Parameter(table)
    optimizer = PEERS[call.work]([table], lr=LEARNING_RATE)

    def update(batch: int) -> None:
        table.grad = torch.sparse_coo_tensor(
            ids[batch][None], values[batch], table.shape, check_invariants=False
        )
        optimizer.step()

    return update, lambda: difference(weights, table.detach())


def times(settings: Settings) -> Checks:
    device, core = _device(settings), Core(settings)

    def timed(work: str, workload: str) -> Figures:
        gc.collect()
        torch.cuda.empty_cache()  # Our arrays do not come from its allocator.
        call = Call(core, settings, work, workload, COPIES)
        peer, difference = _peer(call, device)
        ours, theirs = medians({"ours": call, "peer": peer}, core.wait, settings.rounds).values()
        figures = {"tf_sparse": f"{ours:.3f}", "PyTorch": f"{theirs:.3f}"}
        figures |= {"ratio": f"{theirs / ours:.1f}x", "differ by": f"{(apart := difference()):.0e}"}
        if not apart <= TOLERANCE:
            raise FailedError(f"Our result differs from PyTorch's by {apart:g}.", figures)
        return figures

    calls = {", ".join(call): partial(timed, *call) for call in WITH_PEERS}
    return {"version": lambda: f"PyTorch {torch.__version__}", **calls}


def launch_name(symbol: str) -> str:
    """Ours are like `RunGrid<tf_sparse::gpu::(anonymous namespace)::SumBags<4>>(...)`."""
    known = re.search(r"RunGrid<[^<>]*::(\w+)|(RadixSort|Scan|Memset|Memcpy)", symbol)
    return (known[1] or known[2]) if known else "other"


def profiles(settings: Settings) -> Checks:
    if _device(settings) != "cuda":
        raise NotRunError("The profiler needs a card.")
    core = Core(settings)

    def profiled(work: str, workload: str) -> Figures:
        call = Call(core, settings, work, workload, copies=1)
        medians({work: call}, torch.cuda.synchronize, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
            for batch in range(BATCHES):
                call(batch)
                torch.cuda.synchronize()
        events = [e for e in recorded.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        if not events:
            raise NotRunError("The profiler recorded nothing on this machine.")
        totals: dict[str, float] = collections.defaultdict(float)
        for event in events:
            totals[launch_name(event.name)] += event.device_time / BATCHES
        return {
            "launches": f"{len(events) / BATCHES:.0f}",
            "microseconds": f"{sum(totals.values()):.0f}",
            "by kernel": ", ".join(f"{name} {time:.0f}" for name, time in totals.items()),
        }

    return {", ".join(call): partial(profiled, *call) for call in CALLS if call[0] != "step"}
