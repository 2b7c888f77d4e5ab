"""The report, in Markdown. It is written again after each result, so that one always exists."""

import collections
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.gpu.child import STARTING
from benchmarks.gpu.part import FAILED, NOT_RUN, PASSED, Part, Result


class Report:
    def __init__(self, path: Path, parts: Sequence[Part], preface: Sequence[str]) -> None:
        self.path, self._preface = path, preface
        self.results: dict[Part, list[Result]] = {part: [] for part in parts}
        self._start, self._lock = time.monotonic(), threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    def record(self, part: Part, result: Result) -> None:
        with self._lock:
            self.results[part].append(result)
            figures = ", ".join(f"{name}: {value}" for name, value in result.figures.items())
            remark = "" if result.status == FAILED else figures or result.text
            line = f"{result.status:8}{part.name}: {_title(result)}"
            print(f"{line} ({_one_line(remark)})" if remark else line, flush=True)
            self.write()

    def counts(self, parts: Iterable[Part] | None = None) -> collections.Counter[str]:
        chosen = self.results if parts is None else parts
        return collections.Counter(r.status for part in chosen for r in self.results[part])

    def summary(self) -> str:
        counts, seconds = self.counts(), time.monotonic() - self._start
        tally = f"{counts[PASSED]} passed, {counts[FAILED]} failed and {counts[NOT_RUN]} not run"
        return f"{tally}, in {seconds:.0f} s."

    def write(self, verdict: str = "The command has not ended.") -> None:
        statuses = PASSED, FAILED, NOT_RUN
        overview = [
            {"part": part.name, **{s.lower(): str(self.counts([part])[s]) for s in statuses}}
            for part in self.results
        ]
        blocks = ["# tf_sparse on a GPU", f"**{verdict}** {self.summary()}", *self._preface]
        blocks.append(_table(overview))
        for part, results in self.results.items():
            if results:
                blocks += [f"## {part.name}", part.about, _table(list(map(_row, results)))]
            for result in (result for result in results if result.status == FAILED):
                blocks += [f"### Failed: {_title(result)}", f"````\n{result.text.strip()}\n````"]
        self.path.write_text("\n\n".join(blocks) + "\n", "utf-8")


def _title(result: Result) -> str:
    return "the whole part" if result.check == STARTING else result.check


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _row(result: Result) -> dict[str, str]:
    row = {"check": _title(result), "result": result.status, "seconds": f"{result.seconds:.0f}"}
    remark = "See below." if result.status == FAILED else result.text
    return row | result.figures | ({"remark": remark} if remark else {})


def _table(rows: Sequence[dict[str, str]]) -> str:
    columns = sorted(dict.fromkeys(name for row in rows for name in row), key="remark".__eq__)
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    cells = ([_one_line(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
