"""A process's resident memory, from Linux's own accounts."""

import re
from pathlib import Path

GIB = 2**30


def _status(field: str, process: int | str = "self") -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(kilobytes)


def resident() -> int:
    return _status("VmRSS")


def peak(process: int | str = "self") -> int:
    return _status("VmHWM", process)


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
