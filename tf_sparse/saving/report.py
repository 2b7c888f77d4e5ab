"""What `load_checkpoint` says that it did."""

from collections.abc import Sequence

from tf_sparse.saving.manifest import Array
from tf_sparse.saving.matching import Matching


class LoadReport:
    """Printing it gives a table, with the reason for each array that was skipped.

    Attributes:
        loaded: The names of the model's and its optimizer's arrays that were loaded.
        skipped: The names of those that were left as they were.
        unused: The names of the checkpoint's arrays that went nowhere.
    """

    def __init__(self, matching: Matching, saved: Sequence[Array], own: Sequence[Array]) -> None:
        sources, used = matching.sources, {source.key for source in matching.sources.values()}
        self._lines = [
            *(
                (a.full_name, "loaded", _change(sources[a.key], a, matching))
                for a in own
                if a.key in sources
            ),
            *(
                (a.full_name, "skipped", matching.reasons[a.key])
                for a in own
                if a.key not in sources
            ),
            *(
                (array.full_name, "unused", matching.unused.get(array.key, ""))
                for array in saved
                if array.key not in used
            ),
        ]
        self.loaded, self.skipped, self.unused = (
            [name for name, outcome, _ in self._lines if outcome == wanted]
            for wanted in ("loaded", "skipped", "unused")
        )

    def __repr__(self) -> str:
        lines = [("array", "outcome", "note"), *self._lines]
        width = max(len(name) for name, _, _ in lines)
        return "\n".join(f"{a:{width}}  {b:7}  {c}".rstrip() for a, b, c in lines)


def _change(source: Array, array: Array, matching: Matching) -> str:
    notes = [f"from '{source.full_name}'"] if source.name != array.name else []
    if source.keyed:
        notes += [matching.remarks.get(source.key, f"{source.shape[0]:,} keys")] * bool(
            source.census
        )
    elif source.shape != array.shape:
        notes.append(f"the first {source.shape[0]:,} of {array.shape[0]:,} rows")
    if source.dtype != array.dtype:
        notes.append(f"cast from {source.dtype}")
    return ", ".join(notes)
