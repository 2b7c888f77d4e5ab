"""The parts of the command, in their order."""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any

from benchmarks.gpu.part import Part
from benchmarks.gpu.runner import Stage


def _part(name: str, function: str, about: str, **options: Any) -> Part:
    return Part(name, f"benchmarks.gpu.{function}", about, **options)


MACHINE = _part("machine", "machine.facts", "What the command ran on.")
CARD = _part("card", "machine.card_facts", "The first card that CUDA shows. All parts run on it.")
_on_card = partial(_part, needs=CARD.name, patience=3)
BUILD = _on_card("build", "build.core", "Builds the kernels, without TensorFlow.")
DEVICES = _on_card("tensorflow", "devices.facts", "Finds the GPU, or builds the stand-in devices.")
PREPARATIONS = MACHINE, CARD, BUILD, DEVICES

_on_core, _on_keras = partial(_part, needs=BUILD.name), partial(_part, needs=DEVICES.name)
_on_torch = partial(_on_core, on_torch=True)
_BESIDE_CPU = "trains on the GPU and on the CPU, and must end alike."
_CHECKS = [
    _on_core("kernels", "checks.kernels.plain", "Each kernel, against a plain reference."),
    _on_keras("tables", "checks.models.tables", f"Each kind of table {_BESIDE_CPU}"),
    _on_keras("options", "checks.models.options", f"Each optimizer option {_BESIDE_CPU}"),
    _on_keras("tables-xla", "checks.models.tables_xla", "The tables, with `jit_compile=True`."),
    _on_keras("options-xla", "checks.models.options_xla", "The options, with `jit_compile=True`."),
    _on_keras("two-gpus", "checks.models.two_gpus", "`MirroredStrategy` on two logical GPUs."),
    _on_keras("uses", "checks.uses.checks", "Files, exports, bad ids and other inputs."),
    _on_core("memcheck", "checks.kernels.memcheck", "The kernels, under compute-sanitizer."),
    _on_core("synccheck", "checks.kernels.synccheck", "The kernels, under compute-sanitizer."),
]
_LARGE = [
    _on_core("large-kernels", "checks.large_kernels.checks", "Rows beyond 2^31 elements."),
    _on_keras("large-table", "checks.large_model.unpooled", "A model beyond 2^31 elements."),
    _on_keras("large-bags", "checks.large_model.pooled", "The same, with pooling."),
]
_KERNEL_TIMES = _on_core(
    "kernel-times",
    "timing.kernels.checks",
    "Median milliseconds a call, without TensorFlow. Calls are queued back to back, or each is "
    "timed alone, from the host until the card has finished. The floor is the time that the bytes "
    "which must move would take at the measured bandwidth of a copy. A step is a lookup and Adam.",
)
_TORCH_TIMES = _on_torch(
    "torch-times",
    "timing.beside_torch.times",
    "Median milliseconds a call, each timed alone and in turns with PyTorch's. The peers are "
    "`torch.optim.SparseAdam` and `Adagrad`, indexing, and `embedding_bag`.",
)
_STEP_TIMES = _on_keras(
    "step-times",
    "timing.steps.checks",
    "Median milliseconds a training step, with Adagrad, TF32 and batches from host memory. Each "
    "contender has a process of its own, and they take turns. Keras models run `fit` with its "
    "default `jit_compile`, unless a column says otherwise. PyTorch is eager.",
    patience=2,  # It has limits of its own for each contender.
)
_PROFILE = _on_torch(
    "profile",
    "timing.beside_torch.profiles",
    "Launches and microseconds on the card in one call, by PyTorch's profiler.",
)

# Timings and large tables have the card to themselves.
STAGES = [
    Stage(6, [MACHINE, CARD]),
    Stage(22, [BUILD, DEVICES, *_CHECKS]),
    *(Stage(3, [part]) for part in _LARGE),
    Stage(4, [_KERNEL_TIMES]),
    Stage(4, [_TORCH_TIMES]),
    Stage(18, [_STEP_TIMES]),
    Stage(2, [_PROFILE]),
]
PARTS = {part.name: part for stage in STAGES for part in stage.parts}


def stages(names: Collection[str]) -> list[Stage]:
    """Returns the stages of these parts, and of those that they need."""
    chosen = {MACHINE.name}
    for name in names:
        needed: str | None = name
        while needed:
            chosen.add(needed)
            needed = PARTS[needed].needs
    kept = [dataclasses.replace(s, parts=[p for p in s.parts if p.name in chosen]) for s in STAGES]
    return [stage for stage in kept if stage.parts]
