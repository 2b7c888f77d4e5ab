"""What `export` says of the tables that it wrote."""

from collections.abc import Sequence
from typing import NamedTuple


class TableReport(NamedTuple):
    """One table as the export holds it."""

    name: str
    dtype: str
    rows: int
    bytes: int
    largest_error: float


class ExportReport:
    """The size and the error of each exported table. Printing it gives a line for each.

    Attributes:
        tables: For each table's name, its `dtype`, `rows`, `bytes` and `largest_error` in the
            export. A collection's table is called "layer/table".
    """

    def __init__(self, tables: Sequence[TableReport]) -> None:
        self.tables: dict[str, TableReport] = {}
        for table in tables:
            name = table.name
            while name in self.tables:  # layers of nested models may have the same name
                name += "'"
            self.tables[name] = table

    def __repr__(self) -> str:
        lines = [("table", "dtype", "rows", "bytes", "largest error")]
        lines += [
            (name, dtype, f"{rows:,}", f"{size:,}", f"{error:.3g}")
            for name, (_, dtype, rows, size, error) in self.tables.items()
        ]
        width = max(len(line[0]) for line in lines)
        return "\n".join(
            f"{a:{width}}  {b:8}  {c:>13}  {d:>15}  {e:>13}" for a, b, c, d, e in lines
        )
