"""The training job's end of plain_server.py."""

import json
import subprocess
import sys
import tempfile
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
        self._export = folder / "export"
        self._files: list[Path] = []  # the change files, from number 1 on
        self._process: subprocess.Popen[str] | None = None

    def ship(self, model: keras.Model) -> int:
        """Sends the whole model the first time, and then its changes. Returns their size."""
        if self._process is None:
            tf_sparse.export(
                model, self._export, table_dtype="int8", updatable=True, input_signature=self._specs
            )
            self.restart()
            return sum(path.stat().st_size for path in self._export.rglob("*") if path.is_file())
        path = self._folder / f"changes-{len(self._files) + 1}.npz"
        tf_sparse.export_changes(model, path)
        self._files.append(path)
        self.catch_up()
        return path.stat().st_size

    def restart(self) -> None:
        """Starts a new process, which has only the export until it is made to catch up."""
        self.close()
        program, pipe = Path(__file__).with_name("plain_server.py"), subprocess.PIPE
        command = [sys.executable, str(program), str(self._export)]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def status(self) -> dict[str, int]:
        """Returns the id of the server's `export`, and the `number` of its last change file."""
        return dict(self._ask(status=None))

    def catch_up(self) -> int:
        """Sends the files that the server lacks, in one request. Returns how many those were."""
        missing = self._files[self.status()["number"] :]
        if len(missing) == 1:
            self._ask(update=str(missing[0]))
        elif missing:
            with tempfile.TemporaryDirectory() as folder:
                tf_sparse.merge_changes(missing, merged := Path(folder, "merged.npz"))
                self._ask(update=str(merged))
        return len(missing)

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
