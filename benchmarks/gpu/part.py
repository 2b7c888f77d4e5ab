"""What a part of the command is, and how it tells the runner of its results.

A part is a function from the settings to its checks, by name. A timing is a check that returns
figures. child.py runs a part in a process of its own.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"

Figures = dict[str, str]  # a row of the part's table, by column
Checks = Mapping[str, Callable[[], Figures | str | None]]


@dataclass(frozen=True)
class Settings:
    folder: str  # to build in
    stand_in: bool
    brief: bool
    rounds: int
    torch_python: str | None  # an interpreter that has PyTorch
    patience: float  # the seconds after which a check counts as hung


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # its module, a dot, and its name
    about: str
    needs: str | None = None  # a part that must have passed
    on_torch: bool = False  # whether it runs in the interpreter that has PyTorch
    patience: float = 1  # as a multiple of the settings'


@dataclass(frozen=True)
class Result:
    check: str
    status: str
    text: str = ""
    figures: Figures = field(default_factory=dict)
    seconds: float = 0


class NotRunError(Exception):
    """Says why a part or a check cannot run here."""


class FailedError(Exception):
    """A failure that needs no traceback. It keeps the figures that were measured all the same."""

    def __init__(self, message: str, figures: Figures | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}


def cases(
    settings: Settings, title: str, check: Callable[..., Any], values: Iterable[str]
) -> Checks:
    """Returns a check for each value, whose name is `title` with the value in its braces."""
    chosen = list(values)[: 1 if settings.brief else None]
    return {title.format(value): partial(check, value) for value in chosen}
