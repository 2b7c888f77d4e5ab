"""Decides where the tables of a collection live. It needs only their sizes."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tf_sparse.tables.layout import Section
from tf_sparse.tables.partition import Partition

# A batch reads most rows of such a table, so summing all of its gradient costs no more than sending
# the touched rows, and its lookups send nothing.
MAX_REPLICATED_ROWS = 1024
# A whole table is at most this part of what a device holds, which bounds the imbalance.
MAX_WHOLE_SHARE = 1 / 8


class Demand(NamedTuple):
    """What the planner is told of one table."""

    sharding: str
    partition: Partition  # for "rows"
    width: int
    element_bytes: int
    on_host: bool = False
    may_be_copied: bool = True

    @property
    def row_bytes(self) -> int:
        return self.width * self.element_bytes

    @property
    def size(self) -> int:
        return self.partition.rows * self.row_bytes


class Placement(NamedTuple):
    """What the planner has decided for one table of a `Plan`.

    Attributes:
        sharding: `"replicated"`, `"whole"` or `"rows"`, as in `Table`.
        devices: The numbers of the devices that hold any of the table, counted over all workers.
        bytes_by_device: How much of the table each device holds, without optimizer state.
        on_host: Whether the table is in host memory. The devices are then workers.

    Example:
        >>> import tf_sparse
        >>> tf_sparse.DistEmbeddingCollection({"items": tf_sparse.Table(100, 8)}).plan["items"]
        Placement(sharding='whole', devices=(0,), bytes_by_device=(3200,), on_host=False)
    """

    sharding: str
    # Those that hold any of the table, numbered over all workers. With `on_host` they are workers.
    devices: tuple[int, ...]
    bytes_by_device: tuple[int, ...]
    on_host: bool


class Plan(Mapping[str, Placement]):
    """A collection's `plan`, which maps each table's name to its `Placement`.

    Example:
        >>> import tf_sparse
        >>> print(tf_sparse.DistEmbeddingCollection({"items": tf_sparse.Table(2**20, 64)}).plan)
        table       rows  width     MiB  sharding  devices
        items  1,048,576     64  256.00  whole     0
        MiB by device: 256.00
    """

    def __init__(
        self, demands: Mapping[str, Demand], devices: int, hosts: int = 1, copies: bool = True
    ) -> None:
        """Without `copies` a table that would be replicated is kept whole."""
        self._copies = copies
        self._demands = dict(sorted(demands.items()))
        self._holders = {False: devices, True: hosts}  # by `on_host`
        self._sections: dict[str, Section] = {}
        self._placements: dict[str, Placement] = {}
        for on_host in self._holders:
            self._fill(on_host)

    def _fill(self, on_host: bool) -> None:
        """Places all the tables that go to the hosts, or all the others."""
        demands = {name: d for name, d in self._demands.items() if d.on_host == on_host}
        devices = self._holders[on_host]
        share = sum(demand.size for demand in demands.values()) / devices
        whole = []
        for name, demand in demands.items():
            sharding = _choose(demand, devices, share)
            if sharding == "whole" or (sharding == "replicated" and not self._copies):
                whole.append(name)
            elif sharding == "rows":
                self._place(name, sharding, Section(demand.partition, name))
            else:
                copied = Section(Partition(demand.partition.rows), name, devices)
                self._place(name, sharding, copied)

        # The largest first, each on the device that holds the least so far.
        loads = sorted((load, device) for device, load in enumerate(self.loads(on_host)))
        for name in sorted(whole, key=lambda name: -demands[name].size):
            load, device = loads[0]
            heapq.heapreplace(loads, (load + demands[name].size, device))
            partition = Partition.whole(demands[name].partition.rows, device)
            self._place(name, "whole", Section(partition, name))

    def _place(self, name: str, sharding: str, section: Section) -> None:
        demand = self._demands[name]
        sizes = [0] * self._holders[demand.on_host]
        for shard in range(max(section.partition.shards, section.copies)):
            rows = len(section.rows_of(shard))
            sizes[shard % len(sizes)] += rows * demand.row_bytes
        devices = tuple(device for device, size in enumerate(sizes) if size)
        self._sections[name] = section
        self._placements[name] = Placement(sharding, devices, tuple(sizes), demand.on_host)

    def loads(self, on_host: bool = False) -> list[int]:
        """Returns a list of the tables' bytes on each device, without optimizer state.

        Args:
            on_host: Whether to count the tables in each worker's host memory instead.

        Example:
            >>> import tf_sparse
            >>> tf_sparse.DistEmbeddingCollection({"items": tf_sparse.Table(100, 8)}).plan.loads()
            [3200]
        """
        sizes = [p.bytes_by_device for p in self._placements.values() if p.on_host == on_host]
        return [sum(table[device] for table in sizes) for device in range(self._holders[on_host])]

    def __getitem__(self, name: str) -> Placement:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._demands)

    def __len__(self) -> int:
        return len(self._demands)

    def __repr__(self) -> str:
        lines = [("table", "rows", "width", "MiB", "sharding", "devices")]
        for name, demand in self._demands.items():
            sharding, devices, sizes, on_host = self[name]
            everywhere = len(devices) == len(sizes) > 1
            where = "all" if everywhere else ", ".join(map(str, devices))
            rows, size = f"{demand.partition.rows:,}", _mebibytes(demand.size)
            where = f"host: {where}" if on_host else where
            lines.append((name, rows, str(demand.width), size, sharding, where))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        totals = [
            f"MiB by {kind}: {', '.join(map(_mebibytes, loads))}"
            for kind, loads in (("device", self.loads()), ("host", self.loads(on_host=True)))
            if any(loads)
        ]
        return "\n".join([*(_line(cells, widths) for cells in lines), *totals])


def section_of(plan: Plan, name: str) -> Section:
    """Returns how a table is spread over shards. It is not a method, to keep it private."""
    return plan._sections[name]


def _choose(demand: Demand, devices: int, share: float) -> str:
    """Returns a table's sharding, where each device should hold `share` bytes in all."""
    if demand.sharding != "auto":
        return demand.sharding
    if devices == 1:
        return "whole"
    if demand.may_be_copied and demand.partition.rows <= MAX_REPLICATED_ROWS:
        return "replicated"
    return "whole" if demand.size <= MAX_WHOLE_SHARE * share else "rows"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f}"


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    aligned = zip(cells, "<>>><<", widths, strict=True)
    return "  ".join(f"{cell:{side}{width}}" for cell, side, width in aligned).rstrip()
