"""The training job's end of plain_server.py."""

import itertools
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

import tf_sparse


class Server:
    """Ships a model to a process that runs plain_server.py, and asks that for predictions."""

    def __init__(self, folder: Path, input_signature: list[Any] | None = None) -> None:
        self._folder, self._specs = folder, input_signature
        self._files = (folder / f"changes-{number}.npz" for number in itertools.count(1))
        self._process: subprocess.Popen[str] | None = None

    def ship(self, model: keras.Model) -> int:
        """Sends the whole model the first time, and then its changes. Returns their size."""
        if self._process is None:
            export = self._folder / "export"
            tf_sparse.export(
                model, export, table_dtype="int8", updatable=True, input_signature=self._specs
            )
            command = [
                sys.executable,
                str(Path(__file__).with_name("plain_server.py")),
                str(export),
            ]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            return sum(path.stat().st_size for path in export.rglob("*") if path.is_file())
        tf_sparse.export_changes(model, path := next(self._files))
        self._ask(update=str(path))
        return path.stat().st_size

    def predict(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """Takes the inputs of the signature `predict`, and returns its only output."""
        lists = {name: np.asarray(ids).tolist() for name, ids in inputs.items()}
        return np.array(self._ask(predict=lists)["output_0"])

    def close(self) -> None:
        if self._process:
            self._process.communicate()

    def _ask(self, **request: Any) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("The server has ended."))
