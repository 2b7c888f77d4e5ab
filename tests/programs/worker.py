"""One worker of a test cluster: `worker.py FOLDER SETUP SCENARIO...`.

SETUP chooses the strategy: see worker_setup.py. A scenario is `name:argument`, and calls the
function of that name, from one of the SUBJECTS, with the argument as a string. What each scenario
returns is pickled into FOLDER.
"""

import functools
import pickle
import runpy

import worker_compression
import worker_failures
import worker_files
import worker_training
from worker_setup import FOLDER, SCENARIOS, STRATEGY

SUBJECTS = [worker_compression, worker_failures, worker_files, worker_training]


def calls(_):
    """Runs the functions that a test gave to `clusters.on_workers`."""
    functions, arguments = pickle.loads((FOLDER / "calls").read_bytes())
    names_in = functools.cache(runpy.run_path)
    return [names_in(path)[name](STRATEGY, *arguments) for path, name in functions]


def function_named(name):
    if name == "calls":
        return calls
    (function,) = (getattr(subject, name) for subject in SUBJECTS if hasattr(subject, name))
    return function


results = {}
for scenario in SCENARIOS:
    name, argument = scenario.split(":")
    results[scenario] = function_named(name)(argument)
resolver = STRATEGY.cluster_resolver
(FOLDER / f"{resolver.task_type}{resolver.task_id}.pickle").write_bytes(pickle.dumps(results))
