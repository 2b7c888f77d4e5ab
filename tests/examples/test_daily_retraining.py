import re
from pathlib import Path

import daily_retraining
import numpy as np
import pytest
import ratings
from helpers import run_python, write_ratings
from text_files import TextError


def test_ratings_come_in_order_of_time_with_ids_of_any_size(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text(f"timestamp,userId,movieId,rating\n30,{2**63 - 1},1,4\n4,7,2,3\n")
    assert ratings.load(path, by_time=True).users.tolist() == [7, 2**63 - 1]
    with pytest.raises(TextError, match="no times"):
        ratings.load(write_ratings(tmp_path), by_time=True)


def test_later_periods_are_predicted_from_the_checkpoint_and_by_the_server(tmp_path):
    columns = np.loadtxt(write_ratings(tmp_path), np.int64) * [10**15, 2**32, 1]
    np.savetxt(tmp_path / "u.data", np.c_[columns, np.arange(len(columns))], "%d", "\t")
    options = "--periods", 4, "--epochs", 5, "--users", 64, "--movies", 64, "--output", tmp_path
    output = run_python(Path(daily_retraining.__file__), tmp_path / "u.data", *options)
    errors = {name: float(error) for name, error in re.findall(r"periods, (\w+): (\S+)", output)}
    assert errors["dynamic"] < 0.5  # untrained, it is 1.1
    assert errors["served"] == pytest.approx(errors["dynamic"], abs=0.002)
    assert (
        re.search(r"\n +4 .* 58 +58 +0% +\d+\n", output) and (tmp_path / "retraining.png").exists()
    )
    assert "server lacked 2 files" in output and "After forgetting 1 user: none" in output
