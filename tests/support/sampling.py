"""Thins out the grids of parameters that are marked `sampled`, unless TF_SPARSE_EVERY_CASE=1.

Each value of each parameter is still run, but not each combination of values. The mark's keywords
name values whose cases all run: `sampled(back_end=["op"])` keeps every case of that back end.

The mark `only_in_ci` and the function `also_in_ci` set cases aside by hand. They are for costly
combinations of features that the remaining cases exercise one by one.
"""

import collections
import os
import random

EVERY_CASE = os.environ.get("TF_SPARSE_EVERY_CASE") == "1"


def also_in_ci(*cases):
    """Returns the cases if every case is to run, and otherwise none: `[a, *also_in_ci(b, c)]`."""
    return cases if EVERY_CASE else ()


def left_out(items):
    """Returns those of pytest's items that are not to run."""
    if EVERY_CASE:
        return []
    grids, spare = collections.defaultdict(list), []
    for item in items:
        if item.get_closest_marker("only_in_ci"):
            spare.append(item)
        elif mark := item.get_closest_marker("sampled"):
            grids[item.path, item.originalname].append((item, mark.kwargs))
    for grid in grids.values():
        kept = covering([item.callspec.params for item, _ in grid], grid[0][1])
        spare += [item for number, (item, _) in enumerate(grid) if number not in kept]
    return spare


def covering(cases, always):
    """Returns the numbers of a few cases that have every value between them. A case is a dict."""
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    kept = {n for n, case in enumerate(cases) if any(case[k] in v for k, v in always.items())}
    uses = collections.Counter(value for number in kept for value in values[number])

    def worth(number):
        """New values come first, and then those that are used least."""
        counts = [uses[value] for value in values[number]]
        return counts.count(0), -sum(counts)

    order = random.Random(0).sample(range(len(cases)), len(cases))
    while worth(best := max(order, key=worth))[0]:
        kept.add(best)
        uses.update(values[best])
    return kept
