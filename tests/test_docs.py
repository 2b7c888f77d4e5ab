"""Runs each page's Python blocks in order. Those marked `python cluster` are only compiled."""

import re
from pathlib import Path

import numpy as np
import pytest
from shipped import holds

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python( cluster)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


ON_CALL = ROOT / "docs/on-call.md"
APART = {ON_CALL, ROOT / "docs/moving-in.md"}  # test_moving_in.py runs the second


def names_after(page):
    text, names = page.read_text(), {}
    for block in BLOCK.finditer(text):
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        if not block[1]:
            exec(code, names)
    return names


@pytest.mark.parametrize("page", sorted(set(PAGES) - APART), ids=lambda page: page.name)
def test_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names_after(page)


def test_the_recipe_for_erasing_leaves_the_key_in_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    person = np.int64(names_after(ON_CALL)["person"])
    assert holds(tmp_path, person + 1) and not holds(tmp_path, person)
