"""Options that stock Keras takes and we do not are refused by name, with a remedy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, DistEmbeddingCollection, DynamicEmbedding, Table

LAYERS = {
    "fixed": lambda **options: DistEmbedding(5, 2, **options),
    "dynamic": lambda **options: DynamicEmbedding(5, 2, **options),
    "collection": lambda **options: DistEmbeddingCollection({"a": Table(5, 2)}, **options),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@every_layer
@pytest.mark.parametrize("dtype", ["complex64", "complex128", "int32", "int64", "bool"])
def test_rows_must_be_floats(make, dtype):
    with pytest.raises(ValueError, match=f"that of its rows.*dtype='{dtype}'"):
        make(dtype=dtype)


@every_layer
def test_lora_and_quantization_name_what_to_do(make):
    with pytest.raises(ValueError, match=r"LoRA\. Train the table itself"):
        make(lora_rank=2)
    with pytest.raises(ValueError, match=r"LoRA\. Train the table itself"):
        make(lora_rank=None).enable_lora(2)
    with pytest.raises(ValueError, match=r"quantization.*tf_sparse\.export"):
        make(dtype="int8_from_float32")
    with pytest.raises(NotImplementedError, match=r"quantization.*tf_sparse\.export"):
        make().quantize("int8")


@pytest.mark.parametrize(
    ("initializer", "received"),
    [
        (tf.random_normal_initializer(), "RandomNormal from tensorflow"),
        (tf.zeros_initializer(), "Zeros from tensorflow"),
        (tf.zeros, "zeros from tensorflow"),
        (keras.initializers.Constant([1.0, 0.0]), r"a Constant of shape \(2,\)"),
        ("orthogonal", "Orthogonal from keras"),
    ],
)
def test_a_dynamic_table_says_which_initializers_it_takes(initializer, received):
    with pytest.raises(ValueError, match=f"scalar.*keras.initializers.*Received: {received}"):
        DynamicEmbedding(5, 2, initializer)


@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_a_constraint_is_told_how_to_say_that_it_is_row_wise(kind):
    class Doubling(keras.constraints.Constraint):
        def __call__(self, rows):
            return 2 * rows

    with pytest.raises(ValueError, match="the attribute `axis = -1`"):
        kind(5, 2, num_shards=2, embeddings_constraint=Doubling())
    Doubling.axis = -1
    assert kind(5, 2, num_shards=2, embeddings_constraint=Doubling())([1]).shape == (1, 2)


@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_a_regularizer_that_needs_the_number_of_rows_is_named(kind):
    layer = kind(5, 2, embeddings_regularizer=keras.regularizers.OrthogonalRegularizer())
    with pytest.raises(ValueError, match=r"`embeddings_regularizer`.*Orthogonal.*add `regul"):
        tf.function(layer, autograph=False)(np.array([1, 2]))
