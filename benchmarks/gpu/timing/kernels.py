"""Times each kernel against the bandwidth of the card's own copy."""

from functools import partial

from benchmarks.common.workloads import BATCHES
from benchmarks.gpu.core import Array, Core
from benchmarks.gpu.part import Checks, Figures, Settings
from benchmarks.gpu.timing.calls import CALLS, SHRINKING, Call, medians

COPIED_BYTES = 1 << 30  # far more than any cache holds


def _bandwidth(core: Core, settings: Settings) -> float:
    """Returns the bytes that a copy reads and writes in a millisecond."""
    size = COPIED_BYTES // (SHRINKING if settings.stand_in else 1)
    source, target = (Array(core, (size,), "uint8") for _ in range(2))
    steps = {"copy": lambda _: core.enqueue("copy", target, source, size)}
    return 2 * size / medians(steps, core.wait, settings.rounds, BATCHES)["copy"]


def checks(settings: Settings) -> Checks:
    core = Core(settings)
    bandwidth = _bandwidth(core, settings)

    def timed(work: str, workload: str) -> Figures:
        call = Call(core, settings, work, workload, copies=1)
        queued, alone = (
            medians({work: call}, core.wait, settings.rounds, together)[work]
            for together in (BATCHES, 1)
        )
        floor = call.least_bytes() / bandwidth
        return {
            "distinct rows": f"{call.distinct:,}",
            "back to back": f"{queued:.3f}",
            "alone": f"{alone:.3f}",
            "floor": f"{floor:.3f}",
            "of the bandwidth": f"{floor / queued:.0%}",
        }

    calls = {", ".join(call): partial(timed, *call) for call in CALLS}
    return {"copy": lambda: f"{bandwidth / 1e6:,.0f} GB/s, read and written", **calls}
