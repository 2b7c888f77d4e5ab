"""Row files on several replicas and workers. programs/chief_fit.py has parameter servers."""

import clusters
import moved_rows
import numpy as np
import pytest
from helpers import mirrored

from tf_sparse.tables import pieces


def test_on_two_replicas(tmp_path):
    with mirrored(2).scope():
        layer = moved_rows.collection()
    moved_rows.write_files(tmp_path)
    moved_rows.move(layer, tmp_path)
    moved_rows.assert_moved(tmp_path)


def on_a_worker(strategy, folder):
    """Whichever worker meets an error, all raise, and all are still in step afterwards."""
    pieces.PIECE_ELEMENTS, is_chief = 200, strategy.cluster_resolver.task_id == 0
    with strategy.scope():
        layer = moved_rows.collection()
    layer.set_rows("sharded", [3], [[np.nan] * 3])
    for method, name, message in [
        (layer.export_rows, "nan.npz", "holds NaN for the id 3"),
        (layer.export_rows, "rows.csv", "must end in"),
        (layer.import_rows, "sharded.npz" if is_chief else "none.npz", "no file or folder"),
        (layer.import_rows, "sharded.npz" if is_chief else "other.npz", "must have the same"),
    ]:
        with pytest.raises((ValueError, OSError, RuntimeError), match=message):
            method("sharded", folder / name)
    assert np.isnan(layer.get_rows("sharded", [3])).all()
    moved_rows.move(layer, folder)
    layer.export_rows("keys", folder / f"by-{'chief' if is_chief else 'another'}.npz")


@pytest.mark.only_in_ci
def test_across_workers(tmp_path):
    moved_rows.write_files(tmp_path)
    np.savez(tmp_path / "other.npz", ids=range(20), rows=moved_rows.ROWS + 1)
    clusters.on_workers(on_a_worker, arguments=[tmp_path])
    moved_rows.assert_moved(tmp_path)
    assert [path.name for path in tmp_path.glob("by-*")] == ["by-chief.npz"]
    assert not list(tmp_path.glob("*nan*"))
