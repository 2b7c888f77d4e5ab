"""What `load_checkpoint` says that it did."""

from collections.abc import Sequence

from tf_sparse.saving.manifest import Array
from tf_sparse.saving.matching import Matching


class LoadReport:
    """The outcome of a load. Printing it gives a table, with the reason for each skipped array.

    Attributes:
        loaded: The names of the model's and its optimizer's arrays that were loaded.
        skipped: The names of those that were left as they were.
        unused: The names of the checkpoint's arrays that went nowhere.
    """

    def __init__(
        self, matching: Matching, saved: Sequence[Array], current: Sequence[Array]
    ) -> None:
        sources, used = matching.sources, {source.key for source in matching.sources.values()}
        loaded = [(a.full_name, _note(a, matching)) for a in current if a.key in sources]
        skipped = [(a.full_name, matching.reasons[a.key]) for a in current if a.key not in sources]
        unused = [(a.full_name, matching.notes.get(a.key, "")) for a in saved if a.key not in used]
        self._lines = {"loaded": loaded, "skipped": skipped, "unused": unused}
        self.loaded, self.skipped, self.unused = (
            [name for name, _ in lines] for lines in self._lines.values()
        )

    def __repr__(self) -> str:
        lines = [("array", "outcome", "note")]
        lines += [(name, key, note) for key, found in self._lines.items() for name, note in found]
        width = max(len(name) for name, _, _ in lines)
        return "\n".join(f"{a:{width}}  {b:7}  {c}".rstrip() for a, b, c in lines)


def _note(array: Array, matching: Matching) -> str:
    """Says how a loaded array of the model differs from the saved one."""
    source = matching.sources[array.key]
    renamed = f"from '{source.full_name}'" if source.name != array.name else ""
    cast = f"cast from {source.dtype}" if source.dtype != array.dtype else ""
    return ", ".join(filter(None, [renamed, matching.notes[source.key], cast]))
