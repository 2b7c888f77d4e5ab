"""What a command says on stderr: how far it has come, and what has gone wrong."""

import contextlib
import re
from collections.abc import Callable, Iterator

import tensorflow as tf
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextlib.contextmanager
def shown(title: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar while the block runs, if stderr is a terminal.

    It yields a function that takes how much is done, and how much there is in all.
    """
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(title), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def one_line(error: BaseException) -> str:
    """Returns an error's message, less what TensorFlow adds about its op and its source code."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    text = re.sub(r"\{\{function_node .*?\}\} ?| ?\[Op:\w+\].*|=== Source.*", "", text, flags=re.S)
    return " ".join(text.split()) or type(error).__name__
