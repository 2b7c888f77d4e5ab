"""Puts the facts that inspection.py finds into words."""

import os
from collections.abc import Iterator, Sequence

from tf_sparse.command.inspection import Facts
from tf_sparse.serving.change_file import named

# What `whole` rests on.
_CHECKED = {
    "checkpoint": "every file was read, and matches its checksums and the manifest",
    "export": "its graph parses, and every variable was read and matches its checksum",
    "change file": "every array was read, and matches the checksum",
    "folder": "each was read and checked",
}


def report(facts: Facts) -> str:
    """Returns some labelled lines, and under them a table. A damaged thing may lack either."""
    kind, tables = facts["kind"], facts.get("tables")
    whole = {True: f"yes: {_CHECKED[kind]}", False: "NO", None: "not checked"}[facts["whole"]]
    lines = _aligned([(kind, facts["path"]), *_labelled(facts), ("whole", whole)])
    if kind == "folder":
        return "\n".join([*lines, "", *_aligned(list(_entries(facts["entries"])))])
    if tables:
        heading, cells = _TABLES[kind]
        lines += ["", *_aligned([heading, *((name, *cells(tables[name])) for name in tables)])]
    return "\n".join(lines)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _numbers(facts: Facts) -> str:
    return named(range(facts["first_number"], facts["number"] + 1))


def _labelled(facts: Facts) -> Iterator[tuple[str, str]]:
    if "version" in facts:
        yield "format", f"version {facts['version']}"
    if facts.get("step") is not None:
        yield "step", f"{facts['step']:,}"
    if facts.get("epoch") is not None:
        yield "backup", f"resumes after {facts['epoch']:,} epochs"
    if score := facts.get("score"):
        yield score["monitor"], f"{score['value']:.6g}"
    if "optimizers" in facts:
        yield "optimizers", ", ".join(facts["optimizers"]) or "none"
    for shipment in facts.get("shipments", []):
        reached = f"change file {shipment['number']}" if shipment["number"] else "its export"
        yield "series", f"{shipment['series']}, shipped up to {reached}"
    if "series" in facts:
        yield (
            "series",
            "none, as it is not updatable" if facts["series"] is None else str(facts["series"]),
        )
    if "number" in facts:
        first, last = facts["first_number"], facts["number"]
        yield "number", str(last) if first == last else f"{first} to {last}, merged"
    if "signatures" in facts:
        yield "signatures", ", ".join(facts["signatures"])
    if "bytes" in facts:
        state = facts.get("optimizer_bytes")
        of_which = f", of which {size(state)} is optimizer state" if state else ""
        yield "size", size(facts["bytes"]) + of_which
    for gap in facts.get("gaps", []):
        yield "lacks", f"{_numbers(gap)} of series {gap['series']}"


def _saved_table(table: Facts) -> list[str]:
    notes = ["with strings"] * table["has_strings"] + ["with unknown row"] * table[
        "has_unknown_row"
    ]
    if stats := table["stats"]:
        full = f"{100 * table['rows'] // max(table['capacity'], 1)}% of {table['capacity']:,} held"
        shown = [name for name in ("waiting", "expired", "evicted", "periods") if name in stats]
        notes = [full, *(f"{stats[name]:,} {name}" for name in shown), *notes]
    rows, width, shards = (f"{table[name]:,}" for name in ("rows", "width", "shards"))
    dtype = table["dtype"]
    return [table["kind"], rows, width, dtype, size(table["bytes"]), shards, ", ".join(notes)]


def _served_table(table: Facts) -> list[str]:
    arrays = (f"{array['dtype']} {array['shape']}" for array in table["arrays"])
    return [size(table["bytes"]), ", ".join(arrays)]


def _changed_table(table: Facts) -> list[str]:
    rows = f"{'all ' * table['has_all_rows']}{table['rows']:,}"
    return [rows, f"{table['dropped']:,}", size(table["bytes"])]


_TABLES = {
    "checkpoint": (("table", "kind", "rows", "width", "dtype", "size", "shards", ""), _saved_table),
    "export": (("layer", "size", "stored as"), _served_table),
    "change file": (("array", "rows", "dropped", "size"), _changed_table),
}


def _entries(entries: Sequence[Facts]) -> Iterator[Sequence[str]]:
    """Yields a heading, and a line about each thing in a folder."""
    yield "name", "kind", "size", "whole", ""
    for entry in entries:
        long = ("format", "optimizers", "signatures", "size")
        brief = "; ".join(
            f"{label} {text}" for label, text in _labelled(entry) if label not in long
        )
        whole = {True: "yes", False: "NO", None: "?"}[entry["whole"]]
        name, bytes = os.path.basename(entry["path"]), entry.get("bytes", 0)
        yield name, entry["kind"], size(bytes) if bytes else "", whole, entry["problem"] or brief
