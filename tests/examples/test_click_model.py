import re
from pathlib import Path

import click_model
import clicks
import numpy as np
import pytest
import tensorflow as tf
from helpers import run_python
from text_files import TextError

HEADER = ["Label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
ROWS = [
    ["1", "", "-2", *["7"] * 11, "68fd1e64", *[""] * 25],
    ["0", *["3"] * 13, *["68fd1e64"] * 26],
]


def load(tmp_path, rows, separator=","):
    (tmp_path / "clicks").write_text("".join(separator.join(row) + "\n" for row in rows))
    return clicks.load(tmp_path / "clicks", 100)


@pytest.mark.parametrize(
    ("rows", "separator"),
    [
        (ROWS, "\t"),
        ([["Id", *HEADER], *(["10000", *row] for row in ROWS)], ","),
        ([["a title"], HEADER[::-1], [], *(row[::-1] for row in ROWS)], ";"),
    ],
)
def test_reads_each_layout(tmp_path, rows, separator):
    labels, counts, categories = load(tmp_path, rows, separator)
    assert labels.tolist() == [1, 0]
    np.testing.assert_array_equal(counts, [[np.nan, -2, *[7] * 11], [3] * 13])
    assert categories.tolist() == [row[14:] for row in ROWS]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], ROWS[1][:-1]], "line 2 has 39 columns, but 40"),
        ([["10000", *ROWS[1]]], "line 1 has 41 columns, but 40"),
        ([["2", *ROWS[0][1:]]], "the label '2' is neither 0 nor 1"),
        ([["#N/A", *ROWS[0][1:]], ROWS[1]], "line 1: the label '#N/A'"),
        ([["1", "1.382", *ROWS[0][2:]]], "the count I1, '1.382'"),
        ([HEADER[1:], ROWS[0][1:]], "must have each of LABEL exactly once"),
        ([HEADER], "no impressions"),
    ],
)
def test_names_what_is_wrong(tmp_path, rows, message):
    with pytest.raises(TextError, match=message):
        load(tmp_path, rows)


def test_auc_counts_pairs():
    assert click_model.auc(np.array([0, 0, 1, 1]), np.array([0.1, 0.4, 0.4, 0.8])) == 3.5 / 4


def test_pair_products_have_the_right_gradient():
    vectors = tf.random.normal([2, 4, 3], dtype=tf.float64)
    layer = click_model.PairProducts(dtype="float64")
    pairs = np.einsum("bik,bjk->bij", vectors, vectors)[:, *np.tril_indices(4, -1)]
    np.testing.assert_allclose(layer(vectors), pairs)
    np.testing.assert_allclose(*tf.test.compute_gradient(layer, [vectors]), atol=1e-9)


def test_learns_generated_clicks():
    output = run_python(
        Path(click_model.__file__), "--examples", 60_000, "--epochs", 1, "--batch", 128
    )
    assert "these clicks are generated" in output and "examples a second" in output
    assert float(re.search(r"Test AUC: (\S+)", output)[1]) > 0.7
