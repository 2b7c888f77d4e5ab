import re
from pathlib import Path

import next_item
import numpy as np
import pytest
import sequences
import tensorflow as tf
from helpers import run_python
from text_files import TextError

USERS = [["a", "007", "c"], ["c", "é"]]


@pytest.mark.parametrize(
    "content",
    [
        "1 a 007 c\n2 c é\n".encode(),
        "user\titems\r\n1\ta 007  c\r\n\r\n2\tc é\r\n".encode("utf-16"),
        '# made up\n1;a;"007";c\n2;c;é;\n'.encode("utf-8-sig"),
        '1,"a,007"\n2,"c,é"\n1,c'.encode(),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (path := tmp_path / "sequences").write_bytes(content)
    assert sequences.load(path) == USERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2 3\n2 4 1.2E+15\n", "line 2: '1.2E.15' is not an id"),
        ("1,2,3\n,4,5\n", "line 2 has no user"),
        ("1 2 3\n2 4 n/a\n", "line 2: 'n/a' is not an id"),
        ("item,user\n1,2\n", "line 1: the user must be in the first column"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    if content:
        (tmp_path / "sequences").write_text(content)
    with pytest.raises(TextError, match=message):
        sequences.load(tmp_path / "sequences")


def test_a_title_is_no_user(tmp_path):
    (path := tmp_path / "sequences").write_text("All the orders of 2026\n1 5 6\n2 7 8\n")
    assert sequences.load(path) == [["5", "6"], ["7", "8"]]


def test_utf_8_is_not_taken_for_korean(tmp_path):
    users = [[f"B00{1001 * (user + n)}é" for n in range(9)] for user in range(40)]
    lines = (f"U{user} {' '.join(items)}\n" for user, items in enumerate(users))
    (path := tmp_path / "sequences").write_text("".join(lines), "utf-8")
    assert sequences.load(path) == users


def test_an_id_may_have_a_comma(tmp_path):
    (path := tmp_path / "sequences").write_text("1 a,b c\n2 d\n3 e\n")
    assert sequences.load(path) == [["a,b", "c"], ["d"], ["e"]]


def test_held_out_items_are_never_trained_on():
    long = list(range(2 * next_item.LENGTH + 9))
    windows, validation, test = next_item.split([long, [-1, -2], [-3, -4, -5]])
    assert sorted(label for window in windows for label in window[1:]) == [-2, *long[1:-2]]
    assert max(map(len, windows)) == next_item.LENGTH + 1
    assert validation == [long[:-1], [-3, -4]] and test == [long, [-3, -4, -5]]


def test_it_learns_a_rule_and_its_figures_are_those_of_its_export(tmp_path):
    """Three times in four, the next item is the next number. By chance HR@10 would be 0.05."""
    random = np.random.default_rng(0)
    steps = np.where(random.random((2000, 8)) < 0.75, 1, random.integers(200, size=(2000, 8)))
    users = np.char.add("i", ((steps.cumsum(1) + np.arange(2000)[:, None]) % 200).astype(str))
    users = [list(dict.fromkeys(items)) for items in users.tolist()]
    lines = (f"{user} {' '.join(items)}\n" for user, items in enumerate(users))
    (path := tmp_path / "sequences.txt").write_text("".join(lines))
    output = run_python(Path(next_item.__file__), path, "--epochs", 10, "--output", tmp_path)
    last = re.fullmatch(r"Test: HR@10 (\S+), NDCG@10 (\S+)", output.splitlines()[-1])

    served = tf.saved_model.load(tmp_path)
    best = served.serve(tf.ragged.constant([items[:-1] for items in users]))["items"].numpy()
    hits = best == np.array([[items[-1].encode()] for items in users], object)
    expected = [hits.sum(1).mean(), (hits / np.log2(np.arange(2, 12))).sum(1).mean()]
    np.testing.assert_allclose(np.float64(last.groups()), expected, atol=1e-3)
    assert 0.5 < expected[0] < 0.85
