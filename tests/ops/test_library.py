import json

import pytest
import tensorflow as tf
from helpers import run_python

from tf_sparse import __main__ as self_check
from tf_sparse.ops import library

REBUILD = "pip install --force-reinstall --no-deps"


def test_other_tensorflow_version_gives_the_rebuild_command(tmp_path):
    (tmp_path / "build.json").write_text(json.dumps({"tensorflow": "2.3.4"}))
    with pytest.raises(
        ImportError, match=f"built for TensorFlow 2.3.4, but TensorFlow {tf.__version__}"
    ) as error:
        library.load(tmp_path)
    error.match(REBUILD)


def test_missing_and_unloadable_library(tmp_path):
    with pytest.raises(ImportError, match="no compiled library") as error:
        library.load(tmp_path)
    error.match(REBUILD)
    (tmp_path / "build.json").write_text(json.dumps(library.BUILD))
    (tmp_path / "libtf_sparse_ops.so").write_text("not a library")
    with pytest.raises(ImportError, match="does not load") as error:
        library.load(tmp_path)
    error.match(REBUILD)


def test_import_does_not_start_the_runtime():
    # This call raises once the runtime has started.
    run_python(
        "-c",
        "import tf_sparse, tensorflow as tf; "
        "tf.config.threading.set_inter_op_parallelism_threads(3)",
    )


def test_self_check_passes_and_can_fail(monkeypatch, capsys):
    assert self_check.main() == 0
    assert f"TensorFlow {tf.__version__}" in capsys.readouterr().out
    monkeypatch.setattr(self_check, "back_ends", lambda: {"idle": lambda *_: None})
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out
