"""Trains SASRec (Kang and McAuley, 2018) to predict each user's next item, and exports its top 10.

One dynamic table gives both the transformer's input and the items that it scores. Each user's last
item is held out for the test, and the one before it for validation. Both are ranked among all the
items that the user has not yet seen.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import sequences
import tensorflow as tf
from text_files import TextError

import tf_sparse

WIDTH, LENGTH, BLOCKS, HEADS, DROPOUT = 64, 50, 2, 2, 0.5
NEGATIVES, LEARNING_RATE, TOP = 1024, 0.001, 10
BATCH_ITEMS, MOST_STEPS, MOST_EPOCHS = 1024, 20_000, 300
PATIENCE = 1000  # the steps without a better validation, after which training ends


class Block(keras.Layer):
    """Attention to the earlier items, and then a small network, each with a residual."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = keras.layers.MultiHeadAttention(HEADS, WIDTH // HEADS, dropout=DROPOUT)
        self.inner, self.outer = keras.layers.Dense(2 * WIDTH, "relu"), keras.layers.Dense(WIDTH)
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-8) for _ in range(2)]
        self.dropout = keras.layers.Dropout(DROPOUT)

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        attended = self.attention(hidden, hidden, use_causal_mask=True)
        hidden = self.norms[0](hidden + self.dropout(attended))
        return self.norms[1](hidden + self.dropout(self.outer(self.inner(hidden))))


class SASRec(keras.Model):
    """Takes each user's items so far, as ragged strings, and answers with the best next ones."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.items = tf_sparse.DynamicEmbedding(capacity, WIDTH, keep_strings=True, name="items")
        self.positions = self.add_weight((LENGTH, WIDTH), "uniform", name="positions")
        self.norm = keras.layers.LayerNormalization(epsilon=1e-8)
        self.dropout = keras.layers.Dropout(DROPOUT)
        self.blocks = [Block() for _ in range(BLOCKS)]
        self.loss_mean, self.hit_rate, self.ndcg = map(keras.metrics.Mean, ("loss", "HR", "NDCG"))

    def encode(self, history: tf.RaggedTensor, training: bool) -> tf.Tensor:
        """Returns a vector after each item. Padding comes last, where no item attends to it."""
        rows = self.items(history).to_tensor()
        rows = tf.pad(rows, [[0, 0], [0, tf.maximum(1 - tf.shape(rows)[1], 0)], [0, 0]])
        hidden = self.norm(rows + self.positions[: tf.shape(rows)[1]])
        hidden = self.dropout(hidden, training=training)
        for block in self.blocks:
            hidden = block(hidden, training=training)
        return hidden

    def queries(self, history: tf.RaggedTensor) -> tf.Tensor:
        latest = history[:, -LENGTH:]
        last = tf.maximum(latest.row_lengths() - 1, 0)
        return tf.gather(self.encode(latest, training=False), last, batch_dims=1)

    def call(self, history: tf.RaggedTensor) -> dict[str, tf.Tensor]:
        items, scores = self.items.top_k(self.queries(history), TOP, exclude=history)
        return {"items": items, "scores": scores}

    def train_step(self, window: tf.RaggedTensor) -> dict[str, tf.Tensor]:
        """Every item but the first is the label of those before it."""
        history, labels = window[:, :-1], window[:, 1:].flat_values
        with tf.GradientTape() as tape:
            hidden = self.encode(history, training=True)
            queries = tf.boolean_mask(hidden, tf.sequence_mask(history.row_lengths()))
            loss = tf.reduce_mean(
                tf_sparse.sampled_softmax_loss(self.items, queries, labels, NEGATIVES)
            )
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.loss_mean.update_state(loss)
        return {"loss": self.loss_mean.result()}

    def test_step(self, items: tf.RaggedTensor) -> dict[str, tf.Tensor]:
        """The last item is the label. One that training never saw counts as a miss."""
        history, labels = items[:, :-1], items[:, -1:].flat_values
        places = self.items.rank(self.queries(history), labels, exclude=history)
        hits = tf.cast((places <= TOP) & self.items.contains(labels), tf.float32)
        self.hit_rate.update_state(hits)
        self.ndcg.update_state(hits * np.log(2) / tf.math.log(1 + places))
        return {"HR": self.hit_rate.result(), "NDCG": self.ndcg.result()}


def split(users: Sequence[list[str]]) -> tuple[list[list[str]], ...]:
    """Returns the windows to train on, and the sequences whose last items validate and test.

    A user with fewer than three items has none to spare, and is only trained on.
    """
    tested = [items for items in users if len(items) > 2]
    known = [items[:-2] if len(items) > 2 else items for items in users]
    windows = [
        items[max(end - LENGTH - 1, 0) : end]
        for items in known
        for end in range(len(items), 1, -LENGTH)
    ]
    return windows, [items[:-1] for items in tested], tested


def batches(lists: Sequence[list[str]], shuffle: bool = False) -> tuple[tf.data.Dataset, int]:
    """Returns batches of lists of like length, so that little is padding, and their number."""
    values = np.array([item for items in lists for item in items], object)
    lengths = np.array(list(map(len, lists)))
    ragged = tf.RaggedTensor.from_row_lengths(tf.constant(values, tf.string), lengths)
    budget = BATCH_ITEMS if shuffle else 8 * BATCH_ITEMS
    sizes = np.sort(lengths).clip(max=LENGTH + 1)
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // budget)) + 1
    random = np.random.default_rng(0)

    def epoch() -> Any:
        parts = np.split(np.lexsort([random.random(len(lengths)), lengths]), cuts)
        return (parts[n] for n in (random.permutation if shuffle else range)(len(parts)))

    data = tf.data.Dataset.from_generator(epoch, output_signature=tf.TensorSpec([None], tf.int64))
    data = data.map(lambda chosen: tf.gather(ragged, chosen))
    return data.apply(tf.data.experimental.assert_cardinality(len(cuts) + 1)), len(cuts) + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    form = "each line is a user and then items in order of time (default: the demo's ratings)"
    parser.add_argument("sequences", nargs="?", type=Path, help=form)
    parser.add_argument("--epochs", type=int, default=MOST_EPOCHS, help="the most to train for")
    parser.add_argument("--output", type=Path, default=Path("next_item_output"))
    arguments = parser.parse_args()
    try:
        users = sequences.load(arguments.sequences)
    except TextError as error:
        sys.exit(str(error))
    windows, validation, test = split(users)
    if not (windows and test):
        sys.exit(
            "No user has four items: two to train on, one for validation and one for the test."
        )
    count = len({item for items in users for item in items})
    print(f"{len(users):,} users, {count:,} items, {sum(map(len, users)):,} interactions")

    keras.utils.set_random_seed(0)
    model = SASRec(count)
    model(tf.ragged.constant(windows[:1]))
    model.compile(tf_sparse.SparseAdam(LEARNING_RATE))
    data, steps = batches(windows, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        keeper = tf_sparse.callbacks.ModelCheckpoint(
            folder, "val_NDCG", mode="max", save_best_only=True, max_to_keep=1
        )
        model.fit(
            data,
            validation_data=batches(validation)[0],
            epochs=max(min(arguments.epochs, MOST_STEPS // steps), 1),
            callbacks=[
                keeper,
                keras.callbacks.EarlyStopping(
                    "val_NDCG", patience=max(PATIENCE // steps, 3), mode="max"
                ),
            ],
            shuffle=False,
            verbose=2,
        )
        assert keeper.best
        tf_sparse.load_checkpoint(model, keeper.best, verbose=False)

    history = tf.RaggedTensorSpec([None, None], tf.string)
    tf_sparse.export(model, arguments.output, input_signature=[history])
    served = tf.saved_model.load(arguments.output)
    best = served.serve(tf.ragged.constant(test[:1]))["items"][0].numpy()
    print(f"The export in {arguments.output} offers the first user", *(b.decode() for b in best))
    result = model.evaluate(batches(test)[0], verbose=0, return_dict=True)
    print(f"Test: HR@{TOP} {result['HR']:.4f}, NDCG@{TOP} {result['NDCG']:.4f}")


if __name__ == "__main__":
    main()
