"""The versions, the card and its driver. It needs neither nvcc nor any package."""

import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_core import ROOT

from benchmarks.common.memory import GIB
from benchmarks.gpu.part import Checks, NotRunError, Settings

PACKAGES = r"tf.sparse|tensorflow(.cpu)?|keras|numpy|torch|nvidia.(cuda.runtime|cublas|cudnn).*"
VARIABLES = "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "TF_XLA_FLAGS", "XLA_FLAGS", "TF_GPU_ALLOCATOR"
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR in cuda.h.
CAPABILITY = 75, 76


@dataclass(frozen=True)
class Card:
    description: str
    memory: int  # in bytes


def find_card() -> Card:
    """Asks the driver itself, which follows CUDA_VISIBLE_DEVICES as the kernels will."""
    no_card = "No CUDA card was found: {}. To run without one, pass --stand-in."
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NotRunError(no_card.format("NVIDIA's driver is not installed")) from None

    def call(function: str, *arguments: Any) -> None:
        if code := getattr(driver, function)(*arguments):
            raise NotRunError(no_card.format(f"the driver's {function} gave error {code}"))

    def number(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        call(function, ctypes.byref(answer := kind()), *arguments)
        return answer.value

    call("cuInit", 0)
    device, name = number("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    major, minor = (number("cuDeviceGetAttribute", attribute, device) for attribute in CAPABILITY)
    memory = number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
    version, count = number("cuDriverGetVersion"), number("cuDeviceGetCount")
    return Card(
        f"{name.value.decode()}, sm_{major}{minor}, {memory / GIB:.0f} GiB, the first of {count}. "
        f"The driver supports CUDA {version // 1000}.{version % 1000 // 10}.",
        memory,
    )


def require_memory(settings: Settings, size: float) -> None:
    """Passes over a check that needs more bytes than the card has, less a GiB for its context."""
    if not settings.stand_in and size + GIB > find_card().memory:
        raise NotRunError(f"It needs a card with {size / GIB + 1:.0f} GiB.")


def card_facts(settings: Settings) -> Checks:
    return {"card": lambda: "the stand-in" if settings.stand_in else find_card().description}


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return f"unknown: {command[0]} gave no answer"


def _packages() -> str:
    found = {f"{d.name} {d.version}" for d in importlib.metadata.distributions()}
    return ", ".join(sorted(name for name in found if re.match(f"({PACKAGES}) ", name))) or "none"


def _host() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    cores = f"{len(os.sched_getaffinity(0))} cores of {(models or [platform.machine()])[0]}"
    return f"{cores}, {memory:.0f} GiB, {platform.platform()}"


def facts(settings: Settings) -> Checks:
    query = "--query-gpu=name,driver_version,memory.used,utilization.gpu", "--format=csv"
    variables = [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]
    return {
        "date": lambda: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "commit": lambda: _output("git", "describe", "--always", "--dirty"),
        "host": _host,
        "packages": lambda: f"Python {platform.python_version()}; {_packages()}",
        "compiler": lambda: _output("c++", "--version").splitlines()[0],
        "driver": lambda: _output("nvidia-smi", *query).replace("\n", "; "),
        "environment": lambda: ", ".join(variables) or "no variable of CUDA or XLA is set",
    }
