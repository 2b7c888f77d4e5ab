"""What the processes of a job do together. A lone process does each of these by itself."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf

from tf_sparse.ops import checks

T = TypeVar("T")


def digest(value: object) -> int:
    """Returns a number below 2^31 that stands for the value, and is the same in every process."""
    return zlib.crc32(repr(value).encode()) >> 1


class Processes:
    """A job of one process, which is also the chief. `Workers` is a job of several.

    Every process must make the same calls in the same order.
    """

    index = 0
    count = 1

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def texts(self, text: str, limited: bool = True) -> list[str]:
        """Returns every process's text, cut off at a few thousand bytes.

        Unless `limited`, this waits for the others as long as it takes.
        """
        return [text]

    def integers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Returns every process's integers, of which each must have as many."""
        return [list(numbers)]

    def add_up(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the processes, with the same bits on each. The shape is fixed."""
        return values

    def gather_matrices(self, matrices: Sequence[tf.Tensor], same_size: bool) -> list[tf.Tensor]:
        """Returns every process's matrices, perhaps with rows of zeros at their ends."""
        return list(matrices)

    def ask(
        self,
        subject: object,
        question: Sequence[tf.Tensor],
        answer: Callable[..., Sequence[tf.Tensor]],
        conditions: Sequence[checks.Check] = (),
    ) -> list[list[tf.Tensor]]:
        """Returns what each process's `answer` gives for this one's question, in a graph too.

        The tensors may have any sizes, but need known ranks. All raise if any process's
        `conditions` fail, or if they differ in `subject`.
        """
        if conditions:
            with tf.control_dependencies(checks.enforce(conditions)):
                question = [tf.identity(part) for part in question]
        return [list(answer(*question))]

    def run_stock_collective(self, collective: Callable[[], T]) -> T:
        """Runs one of the strategy's reductions, in order with ours and within the timeout."""
        return collective()

    def number_for_stack(self) -> int:
        """Returns a number that tells one stack's messages from another's."""
        return 0

    def first_difference(self, descriptions: Sequence[str]) -> list[str] | None:
        """Returns each process's entry at the first place where their lists differ, if they do."""

        def differs(value: object) -> bool:
            return len(set(self.texts(str(digest(value))))) > 1

        padded = itertools.chain(descriptions, itertools.repeat("nothing"))
        return self.texts(next(filter(differs, padded))) if differs(descriptions) else None

    def wait_for_all(self) -> None:
        """Waits until every process has come here. Unlike `together`, it has a time limit."""
        self.texts("")

    def from_chief(self, text: str) -> str:
        return self.texts(text)[0]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits until every process has done the block, and raises on all if it raised on any.

        The wait has no time limit, because the block may be long work such as writing files.
        """
        try:
            yield
        except Exception as error:
            self.texts(f"{type(error).__name__}: {error}", limited=False)
            raise
        for index, text in enumerate(self.texts("", limited=False)):
            if text:
                raise RuntimeError(f"Worker {index} failed with {text}")
