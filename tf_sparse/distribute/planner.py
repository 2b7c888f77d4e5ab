"""Decides where the tables of a collection live. It needs only their sizes."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tf_sparse.distribute.layout import Section
from tf_sparse.distribute.partition import Partition

SHARDINGS = ("auto", "replicated", "whole", "rows")
# A batch reads most rows of such a table, so summing all of its gradient costs no more than sending
# the touched rows, and its lookups send nothing.
MAX_REPLICATED_ROWS = 1024
# A whole table is at most this part of what a device holds, which bounds the imbalance.
MAX_WHOLE_SHARE = 1 / 8


class Request(NamedTuple):
    sharding: str
    partition: Partition  # for "rows"
    width: int
    element_bytes: int

    @property
    def row_bytes(self) -> int:
        return self.width * self.element_bytes

    @property
    def size(self) -> int:
        return self.partition.rows * self.row_bytes


class Placement(NamedTuple):
    sharding: str
    devices: tuple[int, ...]  # those that hold any of the table, numbered over all workers
    bytes_by_device: tuple[int, ...]


class Plan(Mapping[str, Placement]):
    """Each table's placement, by its name. Printing it gives a table."""

    def __init__(self, requests: Mapping[str, Request], devices: int) -> None:
        self._requests, self._devices = dict(sorted(requests.items())), devices
        self._sections: dict[str, Section] = {}
        self._placements: dict[str, Placement] = {}
        share = sum(request.size for request in requests.values()) / devices
        whole = []
        for name, request in self._requests.items():
            sharding = _choose(request, devices, share)
            if sharding == "whole":
                whole.append(name)
            elif sharding == "rows":
                self._place(name, sharding, Section(request.partition, name))
            else:
                copied = Section(Partition(request.partition.rows), name, devices)
                self._place(name, sharding, copied)

        # The largest first, each on the device that holds the least so far.
        loads = sorted((load, device) for device, load in enumerate(self.bytes_by_device))
        for name in sorted(whole, key=lambda name: -requests[name].size):
            load, device = loads[0]
            heapq.heapreplace(loads, (load + requests[name].size, device))
            partition = Partition.whole(requests[name].partition.rows, device)
            self._place(name, "whole", Section(partition, name))

    def _place(self, name: str, sharding: str, section: Section) -> None:
        sizes = [0] * self._devices
        for shard in range(max(section.partition.shards, section.copies)):
            rows = len(section.rows_of(shard))
            sizes[shard % self._devices] += rows * self._requests[name].row_bytes
        devices = tuple(device for device, size in enumerate(sizes) if size)
        self._sections[name] = section
        self._placements[name] = Placement(sharding, devices, tuple(sizes))

    @property
    def bytes_by_device(self) -> list[int]:
        """Without optimizer state."""
        sizes = [placement.bytes_by_device for placement in self._placements.values()]
        return [sum(own[device] for own in sizes) for device in range(self._devices)]

    def __getitem__(self, name: str) -> Placement:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._requests)

    def __len__(self) -> int:
        return len(self._requests)

    def __repr__(self) -> str:
        lines = [("table", "rows", "width", "MiB", "sharding", "devices")]
        for name, request in self._requests.items():
            sharding, devices, _ = self[name]
            everywhere = len(devices) == self._devices > 1
            where = "all" if everywhere else ", ".join(map(str, devices))
            rows, size = f"{request.partition.rows:,}", _mebibytes(request.size)
            lines.append((name, rows, str(request.width), size, sharding, where))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        totals = ", ".join(map(_mebibytes, self.bytes_by_device))
        return "\n".join([*(_line(cells, widths) for cells in lines), f"MiB by device: {totals}"])


def section_of(plan: Plan, name: str) -> Section:
    return plan._sections[name]


def _choose(request: Request, devices: int, share: float) -> str:
    if request.sharding != "auto":
        return request.sharding
    if devices == 1:
        return "whole"
    if request.partition.rows <= MAX_REPLICATED_ROWS:
        return "replicated"
    return "whole" if request.size <= MAX_WHOLE_SHARE * share else "rows"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f}"


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    aligned = zip(cells, "<>>><<", widths, strict=True)
    return "  ".join(f"{cell:{side}{width}}" for cell, side, width in aligned).rstrip()
