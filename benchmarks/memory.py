"""This process's resident memory, from Linux's own accounts."""

import re
from pathlib import Path

GIB = 2**30


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
