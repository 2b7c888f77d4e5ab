import pytest

from tf_sparse.tables import pieces


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    """Makes a file of thirty rows come in several parts, and keeps the tests' paths short."""
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 200)
    monkeypatch.chdir(tmp_path)
