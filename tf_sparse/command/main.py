"""The command line: its arguments, its errors and its exit status."""

import argparse
import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import tensorflow as tf

from tf_sparse.command import text
from tf_sparse.command.dump import dump
from tf_sparse.command.inspection import inspect
from tf_sparse.command.progress import one_line
from tf_sparse.saving.files import checked_path


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Says it in one line, where argparse would put the usage in front."""
        self.exit(2, f"tf_sparse: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m tf_sparse",
        description="Reads what tf_sparse has stored. With no command, checks the installation.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser(
        "inspect",
        help="describe a checkpoint, an export or a change file",
        description="Describes a checkpoint, an export or a change file, or each one in a folder. "
        "It reads all their data to see whether they are whole, and exits with 1 if one is not.",
    )
    command.add_argument("path", metavar="PATH")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument(
        "--quick", action="store_true", help="read no rows, and so miss any damage to them"
    )

    command = commands.add_parser(
        "dump",
        help="write a table's rows from a checkpoint to a file",
        description="Writes a table's ids and float32 rows to a file, a piece at a time.",
    )
    command.add_argument("checkpoint", metavar="CHECKPOINT", help="the checkpoint's folder")
    command.add_argument("table", metavar="TABLE", help="a name that `inspect` lists")
    command.add_argument(
        "file",
        metavar="FILE",
        help="its suffix chooses the format: .parquet has `id` and `vector`, .npz `ids` and "
        "`rows`, .npy the rows of the ids from 0 on, .vec is word2vec's text and .txt is GloVe's",
    )
    command.add_argument(
        "--keys", action="store_true", help="write the int64 keys of a table that keeps strings"
    )
    command.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    return parser


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status. An error is one line on stderr."""
    given, problem = _parser().parse_args(arguments), None
    try:
        if given.command == "dump":
            path = given.file.removeprefix("file://")
            output = dump(given.checkpoint, given.table, path, given.keys, given.overwrite)
        else:
            facts = inspect(checked_path(given.path), given.quick)
            output = json.dumps(facts, indent=2) if given.json else text.report(facts)
            problem = facts["problem"]
        print(output, flush=True)
    except BrokenPipeError:  # as under `| head`; Python would flush again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("tf_sparse: Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (OSError, ValueError, MemoryError, ImportError, tf.errors.OpError) as error:
        problem = one_line(error)
    if problem:
        print(f"tf_sparse: {problem}", file=sys.stderr)
    return 1 if problem else 0


def run() -> int:
    """Runs `main` in a process that does nothing else."""
    gc.freeze()  # so that no collection searches all that was imported
    gc.enable()
    tf.config.set_visible_devices([], "GPU")  # or it would take the memory of a training job's
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to delete a draft
    return main(sys.argv[1:])
