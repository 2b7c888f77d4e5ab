import re
import shutil
from functools import partial
from pathlib import Path

import keras
import movielens
import numpy as np
import pytest
import ratings
from helpers import run_python, write_ratings
from text_files import TextError

import tf_sparse

SCRIPT = Path(__file__).parents[2] / "examples/movielens.py"
HEADER = "userId,movieId,rating,timestamp\n"


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "ratings"
    path.write_bytes(text.encode(encoding))
    return ratings.load(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + "1,31,2.5,99\n7,1029,4.0,99\n", "utf-8"),
        ("1,31,2.5\n7,1029,4", "utf-8-sig"),
        ("1\t31\t2.5\t99\r\n7\t1029\t4\t99\r\n", "utf-16"),
        ("1::31::2.5::99\n7::1029::4::99\n", "utf-8"),
        ("1;31;2,5;99\r7;1.029;4,0;99\r", "utf-8"),
        ('sep=;\nNotes é;;\n\n"User ID";"Movie ID";"Rating"\n1;31;2,5\n;;\n7;1029;4\n', "cp1252"),
        (',rating,title,movieId,userId\n0,2.5,"A, B",31.0,1\n1,4,C,"1,029",7\n', "utf-8"),
        (HEADER + "1,31,2.5,99\n" + HEADER + "7,1029,4.0,99\n", "utf-8"),
    ],
)
def test_layouts(tmp_path, text, encoding):
    assert [column.tolist() for column in load(tmp_path, text, encoding)] == [
        [1, 7],
        [31, 1029],
        [2.5, 4],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no ratings"),
        (HEADER, "no ratings"),
        ("movieId,title,genres\n1,A,B\n", "found no ratings"),
        (HEADER + "1,2,3,4\n1,2\n", "line 3 has 2 columns"),
        (HEADER + "1,2,3,5,4\n", "line 2 has 5 columns"),
        (HEADER + "1,2,,4\n", "line 2: the rating ''"),
        (HEADER + "1,2,nan,4\n", "line 2: the rating 'nan'"),
        (HEADER + "1,2.5,3,4\n", "line 2: the movie id '2.5'"),
        (HEADER + "1,2.000,3,4\n", "line 2: the movie id '2.000'"),
        ("-1,2,3,4\n", "line 1: the user id '-1'"),
        (HEADER + "1,99999999999,3,4\n", "the movie id"),
        ("0,1,2,3,4\n", "Add a header"),
    ],
)
def test_bad_file(tmp_path, text, message):
    with pytest.raises(TextError, match=message):
        load(tmp_path, text)


def test_an_archive_is_named(tmp_path):
    archive = shutil.make_archive(
        tmp_path / "ratings", "zip", write_ratings(tmp_path).parent, "u.data"
    )
    with pytest.raises(TextError, match="archive or a workbook"):
        ratings.load(Path(archive))


def test_missing_file_gets_a_message_and_no_traceback(tmp_path):
    output = run_python(SCRIPT, tmp_path / "absent.csv", status=1)
    assert "absent.csv: No such file" in output and "Traceback" not in output


def test_model_beats_the_baseline_and_is_served(tmp_path):
    output = run_python(SCRIPT, "--output", tmp_path)
    found = re.search(
        r"Test RMSE: (\S+) \(bias-only baseline: (\S+)\)(?s:.*)test RMSE is (\S+)", output
    )
    model, baseline, served = map(float, found.groups())
    assert model == served < baseline < np.std(ratings.sample().stars)
    small = {dtype: float(error) for dtype, error in re.findall(r"In (int.),.* (\S+)\n", output)}
    assert small == {"int8": pytest.approx(model, 0.001), "int4": pytest.approx(model, 0.01)}
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.only_in_ci
def test_bfloat16_tables_end_within_a_percent_of_float32():
    train, test = movielens.split(ratings.sample())
    errors = []
    for dtype in ("float32", "bfloat16"):
        keras.utils.set_random_seed(0)
        layer = partial(tf_sparse.DistEmbedding, table_dtype=dtype)
        model = movielens.build_model(672, 163_950, float(train.stars.mean()), layer)
        movielens.compile_model(model)
        model.fit(movielens.features(train), train.stars, movielens.BATCH, 5, verbose=0)
        errors.append(movielens.rmse(model(movielens.features(test)), test))
    assert errors[0] < 0.89 and abs(errors[1] / errors[0] - 1) < 0.01  # biases alone give 0.89
