"""Reads users' items in order of time: from a file with a line for each user, or from MovieLens."""

import re
from collections import defaultdict
from pathlib import Path

import ratings
from text_files import TextError, lines_of, rows_of

USER = re.compile(r"(user|customer|session)[ _-]?(id)?|uid", re.IGNORECASE)
# What a spreadsheet makes of a long number or a formula. It no longer says which item it was.
REFORMATTED = re.compile(r"\d+[.,]\d+(E[-+]?\d+)?|\d+E[-+]\d+|#[A-Z/0]+[!?]?")
# Ids are served as text, and among all encodings short ones are often taken for another script.
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def _words_by_line(path: Path) -> dict[int, list[str]]:
    """Returns the lines that have a user and an item, by their numbers."""
    lines = [line.removesuffix("\n") for line in lines_of(path, encodings=ENCODINGS)]
    lines = ["" if line.startswith("# ") else line for line in lines]
    # A sign that few lines have is part of their ids. Spaces and tabs always separate.
    filled = sum(map(bool, lines))
    common = (sign for sign in ",;|" if 2 * sum(sign in line for line in lines) > filled)
    separator = max(common, key="".join(lines).count, default="\t")
    found = {}
    for number, cells in rows_of(lines, separator):
        words = [word for cell in cells for word in cell.replace(separator, " ").split()]
        if len(words) > 1:
            found[number] = words if cells[0] else ["", *words]
    return found


def _read(path: Path) -> list[list[str]]:
    lines = _words_by_line(path)
    # Where ids are numbers, a word is a title or a remark. Other ids give no such sign.
    are_numbers = 2 * sum("".join(words[:2]).isdigit() for words in lines.values()) > len(lines)
    by_user: dict[str, list[str]] = defaultdict(list)
    for number, (user, *items) in lines.items():
        remarks = [w for w in (user, *items) if are_numbers and not any(map(str.isdigit, w))]
        if not by_user and not USER.fullmatch(user) and any(map(USER.fullmatch, items)):
            raise TextError(f"line {number}: the user must be in the first column.")
        if USER.fullmatch(user) or (not by_user and user in remarks and not items[0].isdigit()):
            continue
        if not user:
            raise TextError(f"line {number} has no user in its first column.")
        for bad in [*filter(REFORMATTED.fullmatch, (user, *items)), *remarks]:
            raise TextError(
                f"line {number}: {bad!r} is not an id. A line must have only a user and then "
                "items, with each id in full."
            )
        by_user[user] += items  # a user may go on in a later line
    return list(by_user.values())


def load(path: Path | None) -> list[list[str]]:
    """Returns each user's items. Ids are words without spaces, and are compared as text."""
    if path is None:
        found, by_user = ratings.sample(by_time=True), defaultdict(list)
        for user, movie in zip(found.users.tolist(), found.movies.tolist(), strict=True):
            by_user[user].append(str(movie))
        return list(by_user.values())
    try:
        return _read(path)
    except (OSError, TextError) as error:
        raise TextError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
