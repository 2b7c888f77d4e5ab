"""The memory that a training step adds, with `queries=` and with a row for each id."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scoring_memory.step import added_by_a_step


def main() -> None:
    print("| ids a query | width | with `queries` | a row for each id |\n|" + " --- |" * 4)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for count, width in itertools.product((16, 256), (32, 512)):
            sizes = [pool.submit(added_by_a_step, count, width, f).result() for f in (True, False)]
            print(f"| {count} | {width} | {sizes[0]:.0f} | {sizes[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
