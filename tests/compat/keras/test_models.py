import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import run_python

from tf_sparse.compat.keras import models

probes = pytest.mark.probes
Dense = keras.layers.Dense
X = np.ones((2, 2), "float32")


class Subclass(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = Dense(2)

    def call(self, x):
        return self.dense(x)


@probes("all_layers", "child_layers")
def test_layers_are_listed_at_every_depth_or_at_the_first():
    model = Subclass()
    model.inner = Subclass()
    assert set(models.all_layers(model)) == {model, model.dense, model.inner, model.inner.dense}
    assert set(models.child_layers(model)) == {model.dense, model.inner}


@probes("symbolic_inputs", "was_called_symbolically")
def test_functional_models_are_told_from_subclasses():
    x, dense = keras.Input((2,), name="x"), Dense(1)
    assert models.symbolic_inputs(keras.Model({"x": x}, dense(x)))["x"] is x
    assert models.symbolic_inputs(keras.Sequential([x, Dense(1)])) is x
    (subclass := Subclass())(X)
    assert models.symbolic_inputs(subclass) is None
    assert models.was_called_symbolically(dense)
    assert not models.was_called_symbolically(subclass.dense)


@probes("export_signature", "as_tensor_spec")
def test_a_signature_leaves_the_batch_size_open():
    (spec,) = models.export_signature(keras.Sequential([keras.Input((2,)), Dense(1)]))
    for given in (spec, keras.Input((2,)), tf.TensorSpec([None, 2])):
        found = models.as_tensor_spec(given)
        assert (found.shape.as_list(), found.dtype) == ([None, 2], tf.float32)


@probes("resume_fit_at", "resumed_epoch")
def test_fit_starts_at_the_epoch_that_a_callback_sets():
    model = Subclass()
    model.compile("sgd", "mse", run_eagerly=True)
    assert models.resumed_epoch(model) is None
    resume = keras.callbacks.LambdaCallback(on_train_begin=lambda _: models.resume_fit_at(model, 2))
    assert model.fit(X, X, epochs=3, verbose=0, callbacks=[resume]).epoch == [2]
    assert models.resumed_epoch(model) == 2
    models.resume_fit_at(model, None)
    assert model.fit(X, X, verbose=0).epoch == [0]


@probes("build_for", "trained_by")
def test_a_spec_builds_the_model_and_its_optimizer():
    model = Subclass()
    model.compile("sgd", "mse")
    assert models.trained_by(model.optimizer) == []
    models.build_for(model, (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])))
    assert model.dense.kernel.shape == (3, 2)
    assert list(map(id, models.trained_by(model.optimizer))) == list(map(id, model.weights))


@probes("build_in_fit")
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_callback_can_build_the_model_without_training_it(eagerly):
    model = Subclass()
    model.compile("sgd", "mse", run_eagerly=eagerly)
    models.build_in_fit(model)
    model.fit(X, X, epochs=0, verbose=0)
    assert not model.dense.built
    build = keras.callbacks.LambdaCallback(on_train_begin=lambda _: models.build_in_fit(model))
    model.fit(X, X, epochs=0, verbose=0, callbacks=[build])
    assert model.dense.built and model.optimizer.iterations.numpy() == 0


@probes("held_in_tensors")
def test_held_variables_are_not_written():
    held, other = keras.Variable(1.0), keras.Variable(1.0)
    with models.held_in_tensors([held], [tf.constant(5.0)]):
        held.assign_add(1.0)
        other.assign_add(1.0)
        assert held.numpy() == 6
    assert (held.numpy(), other.numpy()) == (1, 2)
    held.assign(3.0)
    assert isinstance(held.value, tf.Variable) and held.numpy() == 3


class Join(keras.Layer):
    def build(self, shapes):
        self.scale = self.add_weight(())

    def call(self, inputs):
        return inputs["near"] + inputs["far"]


@probes("layers_after", "first_with_weights_after")
def test_the_layers_after_one_are_found():
    x, first, relu, join, last = keras.Input((2,)), Dense(2), keras.layers.ReLU(), Join(), Dense(1)
    last(join({"near": relu(first(x)), "far": x}))
    assert list(models.layers_after(first)) == [relu, join, last]
    assert list(models.first_with_weights_after(first)) == [(join, ["near"])]
    assert list(models.first_with_weights_after(join)) == [(last, [])]
    assert list(models.layers_after(last)) == []


@probes("default_name")
def test_layers_are_named_after_their_class():
    class NamedRNNLayer(keras.Layer):
        pass

    name = models.default_name(NamedRNNLayer)
    assert [NamedRNNLayer().name for _ in range(2)] == [name, f"{name}_1"]


@probes("alive")
def test_live_objects_of_a_class_and_its_subclasses_are_found():
    class Base:
        pass

    class Derived(Base):
        pass

    objects = [Base(), Derived()]
    assert set(models.alive(Base)) == set(objects)
    objects.pop()
    assert models.alive(Derived) == []


AMONG_NEW_TENSORS = """
import gc, keras, tensorflow as tf
from tf_sparse.compat.keras import models

optimizer = keras.optimizers.SGD()
gc.set_threshold(700)  # Python's default
gc.collect()
tensors = [tf.constant(number) for number in range(650)]
print(models.alive(keras.Optimizer) == [optimizer], gc.isenabled())
"""


def test_the_search_survives_new_tensors_when_a_collection_is_nearly_due():
    assert "True True" in run_python("-c", AMONG_NEW_TENSORS)


def test_the_search_leaves_a_disabled_collector_so():
    gc.disable()
    try:
        models.alive(keras.Optimizer)
        assert not gc.isenabled()
    finally:
        gc.enable()


@probes("compiled_with")
def test_the_calling_model_is_preferred_among_those_with_an_optimizer():
    class Asking(Subclass):
        def ask(self):
            return models.compiled_with(self.optimizer)

    optimizer, first, second = keras.optimizers.SGD(), Asking(), Asking()
    assert models.compiled_with(optimizer) == []
    first.compile(optimizer)
    second.compile(optimizer)
    assert set(models.compiled_with(optimizer)) == {first, second}
    assert first.ask() == [first]


@probes("constructor_attributes")
def test_options_are_found_under_public_and_private_names():
    layer = keras.layers.MultiHeadAttention(num_heads=2, key_dim=3)
    assert "key_dim" not in vars(layer)
    assert models.constructor_attributes(layer, type(layer))["key_dim"] == 3
    assert models.constructor_attributes(Dense(5), Dense)["units"] == 5


@probes("vocabulary_of")
def test_a_vocabulary_has_the_ids_that_its_layer_gives():
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    tokens, ids = models.vocabulary_of(lookup)
    assert sorted(tokens.numpy()) == [b"a", b"b"]
    np.testing.assert_array_equal(lookup(tokens), ids)
    assert models.vocabulary_of(keras.layers.StringLookup()) is None


@probes("mode_of_metric")
def test_keras_knows_which_way_its_metrics_improve():
    model = Subclass()
    model.compile("sgd", "mse", metrics=[keras.metrics.BinaryAccuracy("hits")])
    model.compute_metrics(X, X, X)
    assert models.mode_of_metric(model, "val_loss") == "min"
    assert models.mode_of_metric(model, "hits") == "max"
    with pytest.raises(ValueError, match="cannot tell whether 'other'"):
        models.mode_of_metric(model, "other")


@probes("has_call")
def test_a_model_may_lack_call():
    class OnlySteps(keras.Model):
        pass

    assert models.has_call(Subclass()) and models.has_call(keras.Sequential())
    assert not models.has_call(OnlySteps())
