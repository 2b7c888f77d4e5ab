"""Goes through MovieLens in order of time, with raw ids, from each period's checkpoint to the next.

Each period's ratings are first predicted, and then trained on. A dynamic table is compared with a
hashed one of the same memory. The dynamic model is also exported once, in int8, to a server that
never imports tf_sparse. After each later period that server gets only the changes, and before the
last it restarts and catches up. docs/on-call.md explains how to look after such a job.
"""

import argparse
import contextlib
import shutil
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import movielens
import numpy as np
from ratings import Ratings
from shipping import Server

import tf_sparse

WIDTH = 16
BATCH = 64
PROJECTED = 1000
# A row has a vector and a bias, and as much of Adagrad's state. A key adds at most 48 bytes.
ROW_BYTES, KEY_BYTES = 2 * 4 * (WIDTH + 1), 48

Table = Callable[[keras.KerasTensor, str, int], keras.KerasTensor]


class Outcome(NamedTuple):
    errors: list[float]  # on each period but the first, before training on it
    held: list[int]  # keys after each period, in a dynamic model
    unknown: list[float]  # the share of each period's movies that it first met without a row
    served: list[float]  # the server's errors on the same periods
    shipped: list[int]  # the bytes that it got after each period


def dynamic(ids: keras.KerasTensor, name: str, capacity: int, ttl: int) -> keras.KerasTensor:
    table = tf_sparse.DynamicEmbedding(capacity, WIDTH + 1, ttl=ttl, ttl_unit="periods", name=name)
    return table(ids)


def hashed(ids: keras.KerasTensor, name: str, capacity: int) -> keras.KerasTensor:
    """Looks up hashed ids in a table that needs no memory for keys, and so gets more rows."""
    rows = capacity * (ROW_BYTES + KEY_BYTES) // ROW_BYTES
    return tf_sparse.DistEmbedding(rows, WIDTH + 1, name=name)(keras.layers.Hashing(rows)(ids))


def build_model(table: Table, capacities: dict[str, int], mean: float) -> keras.Model:
    """rating = mean + both biases + user's vector . movie's vector. A row's bias comes first."""
    ids = {name: keras.Input((), dtype="int64", name=name) for name in capacities}
    user, movie = (table(ids[name], f"{name}s", size) for name, size in capacities.items())
    shrink = keras.layers.ActivityRegularization(l2=movielens.SHRINKAGE)
    product = keras.layers.Dot(axes=1)([shrink(user[:, 1:]), shrink(movie[:, 1:])])
    model = keras.Model(ids, product + user[:, :1] + movie[:, :1] + mean)
    model.compile(tf_sparse.SparseAdagrad(0.1, skip_non_finite=True), "mse")
    return model


def retrain(
    make: Callable[[], keras.Model],
    periods: list[Ratings],
    epochs: int,
    folder: Path,
    server: Server | None = None,
) -> Outcome:
    """Each period has a model of its own, as a daily job would, and only the checkpoint is kept."""
    outcome, checkpoint = Outcome([], [], [], [], []), folder / "checkpoint"
    shutil.rmtree(folder / "logs", ignore_errors=True)  # or two runs' curves would be mixed
    for number, period in enumerate(periods):
        keras.utils.set_random_seed(number)
        model, inputs = make(), movielens.features(period)
        if number:
            tf_sparse.load_checkpoint(model, checkpoint)
            outcome.errors.append(movielens.rmse(model(inputs).numpy(), period))
            if server:
                outcome.served.append(movielens.rmse(server.predict(inputs), period))
        monitor = tf_sparse.callbacks.TableMonitor(folder / "logs", projector=PROJECTED)
        logs = model.fit(
            inputs, period.stars, BATCH, epochs, verbose=0, callbacks=[monitor]
        ).history
        tables = [layer for layer in model.layers if isinstance(layer, tf_sparse.DynamicEmbedding)]
        for table in tables:
            table.next_period()
        if server:
            outcome.shipped.append(server.ship(model))
        tf_sparse.save_checkpoint(model, checkpoint)  # last, so that it knows what has been shipped
        if tables:
            outcome.held.append(sum(table.stats()["held"] for table in tables))
            outcome.unknown.append(logs["movies/unknown_share"][0])
        if server and number == len(periods) - 2:
            server.restart()
            print(f"The restarted server lacked {server.catch_up()} files, and took them as one.")
    return outcome


def forget(make: Callable[[], keras.Model], user: int, checkpoint: Path, server: Server) -> None:
    """Removes a user from the table, the checkpoint and the running server."""
    print(f"User {user}'s bias in the checkpoint: {bias_of(user, checkpoint)}")
    tf_sparse.load_checkpoint(model := make(), checkpoint)
    removed = model.get_layer("users").reset_rows([user])
    server.ship(model)
    tf_sparse.save_checkpoint(model, checkpoint)
    print(f"After forgetting {removed} user: {bias_of(user, checkpoint)}")


def bias_of(user: int, checkpoint: Path) -> str:
    row = tf_sparse.read_checkpoint(checkpoint).row("users", user)
    return "none" if row is None else f"{row[0]:+.3f}"


def report(ours: Outcome, theirs: Outcome, seen: list[int]) -> None:
    errors = {"dynamic": ours.errors, "served": ours.served, "hashed": theirs.errors}
    print(f"The export after period 1 has {ours.shipped[0] / 1000:,.0f} kB.")
    print("period  RMSE, dynamic  served  hashed  keys held  keys seen  new movies  kB shipped")
    columns = *errors.values(), ours.held[1:], seen[1:], ours.unknown[1:], ours.shipped[1:]
    for number, (a, b, c, held, known, new, size) in enumerate(zip(*columns, strict=True), 2):
        counts = f"{held:9,}  {known:9,}  {new:10.0%}  {size / 1000:10,.0f}"
        print(f"{number:6}  {a:13.4f}  {b:.4f}  {c:.4f}  {counts}")
    for name, by_period in errors.items():
        print(f"RMSE over all later periods, {name}: {np.sqrt(np.mean(np.square(by_period))):.4f}")


def plot(outcomes: dict[str, Outcome], seen: list[int], path: Path) -> None:
    if (figure := movielens.new_figure(10, 4)) is None:
        return
    errors, keys = figure.subplots(1, 2)
    periods = range(1, len(seen) + 1)
    for name, outcome in outcomes.items():
        errors.plot(periods[1:], outcome.errors, marker=".", label=name)
    errors.set(xlabel="period", ylabel="RMSE (stars)", title="Error on the next period")
    keys.plot(periods, outcomes["dynamic"].held, marker=".", label="held by the dynamic tables")
    keys.plot(periods, seen, color="grey", linestyle="--", label="seen so far")
    keys.set(xlabel="period", ylabel="users and movies", title="Keys")
    errors.legend()
    keys.legend()
    figure.savefig(path, dpi=120)
    print(f"Plot: {path}")


def parse_arguments() -> argparse.Namespace:
    parser = movielens.parser(__doc__)
    parser.set_defaults(epochs=2, output=Path("retraining_output"))
    parser.add_argument("--periods", type=int, default=12, help="of equally many ratings")
    parser.add_argument("--users", type=int, default=500, help="the capacity of their table")
    parser.add_argument("--movies", type=int, default=5000, help="the capacity of their table")
    parser.add_argument("--ttl", type=int, default=6, help="periods until an idle key is dropped")
    arguments = parser.parse_args()
    if arguments.ttl < 1:
        parser.error("--ttl must be at least 1")
    if arguments.periods < 2 or min(arguments.users, arguments.movies) < BATCH:
        parser.error(f"--periods must be at least 2, and --users and --movies at least {BATCH}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    data = movielens.load(arguments, by_time=True)
    if len(data.stars) < arguments.periods:
        sys.exit(f"There are only {len(data.stars)} ratings for {arguments.periods} periods.")
    cuts = np.array_split(np.arange(len(data.stars)), arguments.periods)
    periods = [data.take(cut) for cut in cuts]
    seen = [sum(len(np.unique(ids[: cut[-1] + 1])) for ids in data[:2]) for cut in cuts]
    capacities = {"user": arguments.users, "movie": arguments.movies}
    mean = float(periods[0].stars.mean())
    warnings.filterwarnings("ignore", ".* is full")  # as these tables are meant to be

    ours = partial(build_model, partial(dynamic, ttl=arguments.ttl), capacities, mean)
    theirs = partial(build_model, hashed, capacities, mean)
    output, epochs = arguments.output, arguments.epochs
    checkpoint = output / "dynamic/checkpoint"
    with contextlib.closing(Server(output / "serving")) as server:
        outcomes = {
            "dynamic": retrain(ours, periods, epochs, output / "dynamic", server),
            "hashed": retrain(theirs, periods, epochs, output / "hashed"),
        }
        report(outcomes["dynamic"], outcomes["hashed"], seen)
        forget(ours, int(data.users[-1]), checkpoint, server)
    plot(outcomes, seen, output / "retraining.png")
    print(
        f"Now try: python -m tf_sparse inspect {checkpoint}\n    and: tensorboard --logdir {output}"
    )


if __name__ == "__main__":
    main()
