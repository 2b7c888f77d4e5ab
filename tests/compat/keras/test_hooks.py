"""Keras and TensorFlow must call the private methods that our base classes override."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored

from tf_sparse.compat.keras import hooks
from tf_sparse.compat.keras.hooks import LayerHooks, OptimizerHooks, VariableHooks

probes = pytest.mark.probes


class Layer(LayerHooks):
    passes = 0

    def call(self, x):
        return x

    def _begin_forward_pass(self):
        self.passes += 1

    def _complete_losses(self):
        self.add_loss(tf.constant(3.0))


class Twice(keras.Model):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def call(self, x):
        return self.layer(self.layer(x))


@probes("LayerHooks", "LayerHooks._begin_forward_pass", "LayerHooks._clear_losses")
@probes("begin_forward_pass")
def test_a_forward_pass_begins_once_for_each_outermost_call():
    model = Twice()
    model(tf.ones([1]))
    model.layer.passes = 0
    model(tf.ones([1]))
    assert model.layer.passes == 1
    model.layer(tf.ones([1]))
    assert model.layer.passes == 2
    hooks.begin_forward_pass(model.layer)
    assert model.layer.passes == 3


@probes("LayerHooks._complete_losses", "LayerHooks._get_own_losses")
def test_a_loss_can_be_added_as_the_model_reads_them():
    model = Twice()
    for _ in range(2):
        model(tf.ones([1]))
        assert model.losses == [3.0]


class Variable(VariableHooks):
    """Stores twice what it is given, and saves the negative of what it holds."""

    label, restored, is_exportable = None, None, True

    def __init__(self, value=1.0):
        super().__init__(tf.Variable(value), "variable", trainable=True)

    def store(self, value):
        self.value.assign(2 * value)

    def checkpoint_value(self):
        return -self.value

    def checkpoint_label(self):
        return self.label

    def restore_checkpoint_value(self, value, label):
        self.restored = value, label

    def check_exportable(self):
        if not self.is_exportable:
            raise ValueError("not for export")


@probes("VariableHooks", "VariableHooks._initialize_with_initializer")
def test_the_variable_is_wrapped_and_neither_copied_nor_cast():
    class Reader(keras.Layer):
        def call(self, x):
            return wrapper.value

    variable = tf.Variable(1.0)
    wrapper = VariableHooks(variable, "wrapper", trainable=True)
    assert wrapper.value is variable
    assert Reader(dtype="mixed_float16")(tf.ones([1])).dtype == tf.float32


@probes("VariableHooks.store", "VariableHooks._direct_assign", "VariableHooks.is_stateless")
def test_assigning_calls_store_except_in_a_stateless_scope():
    variable = Variable()
    variable.assign(3.0)
    assert variable.numpy() == 6 and not variable.is_stateless
    with keras.StatelessScope():
        variable.assign(5.0)
        assert variable.is_stateless
    assert variable.numpy() == 6


@probes("VariableHooks.checkpoint_value", "VariableHooks.checkpoint_label")
@probes("VariableHooks.restore_checkpoint_value")
@probes("VariableHooks._serialize_to_tensors", "VariableHooks._restore_from_tensors")
@pytest.mark.parametrize("label", [None, "label"])
def test_a_checkpoint_holds_what_the_hooks_give(tmp_path, label):
    saved, loaded = Variable(3.0), Variable()
    saved.label = loaded.label = label
    path = tf.train.Checkpoint(variable=saved).write(str(tmp_path / "a"))
    tf.train.Checkpoint(variable=loaded).read(path).assert_consumed()
    assert loaded.restored == (-3, label) and loaded.numpy() == 1
    tf.train.Checkpoint(variable=(plain := tf.Variable(0.0))).read(path).expect_partial()
    assert plain == -3


@probes("VariableHooks._copy_trackable_to_cpu")
def test_an_asynchronous_checkpoint_holds_the_same(tmp_path):
    checkpoint = tf.train.Checkpoint(variable=(variable := Variable()))
    options = tf.train.CheckpointOptions(enable_async=True)
    for value in (3.0, 4.0):
        variable.value.assign(value)
        path = checkpoint.write(str(tmp_path / str(value)), options)
        checkpoint.sync()
        assert tf.train.load_variable(path, "variable/.ATTRIBUTES/VARIABLE_VALUE") == -value


@probes("VariableHooks.check_exportable", "VariableHooks._export_to_saved_model_graph")
def test_a_variable_can_refuse_an_export(tmp_path):
    module = tf.Module()
    module.variable = Variable()
    tf.saved_model.save(module, str(tmp_path))
    module.variable.is_exportable = False
    with pytest.raises(ValueError, match="not for export"):
        tf.saved_model.save(module, str(tmp_path))


class Optimizer(OptimizerHooks):
    def __init__(self, **options):
        super().__init__(1.0, **options)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


def ids(variables):
    return list(map(id, variables))


@probes("OptimizerHooks", "OptimizerHooks.variable_key")
def test_every_form_of_a_variable_has_one_key():
    with mirrored(2).scope():
        variable, other = keras.Variable(1.0), keras.Variable(1.0)
    key = Optimizer().variable_key
    assert set(map(key, [variable.value, *variable.value.values])) == {key(variable)}
    assert key(variable) != key(other)


@probes("OptimizerHooks.track")
def test_a_tracked_variable_is_listed():
    optimizer, variable = Optimizer(), keras.Variable(1.0)
    assert id(variable) not in ids(optimizer.variables)
    optimizer.track(variable)
    assert id(variable) in ids(optimizer.variables)


@probes("OptimizerHooks.step_counter", "OptimizerHooks.gradient_sums")
@probes("OptimizerHooks.moving_averages", "OptimizerHooks.built_variables")
def test_the_state_of_the_base_class_is_found():
    optimizer = Optimizer(gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.0)
    variable = keras.Variable(1.0)
    for gradient in (2.0, 4.0, 7.0):
        optimizer.apply([tf.constant(gradient)], [variable])
    assert optimizer.step_counter() == 3 and optimizer.iterations == 1
    assert [total.numpy() for total in optimizer.gradient_sums()] == [7]
    assert [average.numpy() for average in optimizer.moving_averages()] == [-2]
    assert ids(optimizer.built_variables()) == [id(variable)]


@probes("OptimizerHooks.decays")
def test_exclusions_from_decay_are_heeded():
    kernel, bias, gain = (keras.Variable(1.0, name=name) for name in ("kernel", "bias", "gain"))
    optimizer = Optimizer(weight_decay=0.1)
    optimizer.exclude_from_weight_decay([gain], ["bias"])
    optimizer.build([kernel, bias, gain])
    assert list(map(optimizer.decays, [kernel, bias, gain])) == [True, False, False]
    assert not Optimizer().decays(kernel)


@probes("OptimizerHooks.expose")
def test_keras_swaps_what_is_exposed_and_checkpoints_omit_it(tmp_path):
    def saved_names():
        path = tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "a"))
        return tf.train.list_variables(path)

    model, swap = keras.Sequential(), keras.callbacks.SwapEMAWeights()
    model.compile(Optimizer(use_ema=True))
    model.optimizer.build([keras.Variable(0.0)])
    before, variable, average = saved_names(), keras.Variable(1.0), keras.Variable(2.0)
    model.optimizer.expose([variable], [average])
    swap.set_model(model)
    swap.on_test_begin()
    assert (variable.numpy(), average.numpy()) == (2, 1)
    assert saved_names() == before


@probes("OptimizerHooks.with_gradients")
def test_keras_takes_out_missing_and_overwriting_gradients():
    variables = ordinary, _, overwritten = [keras.Variable(1.0) for _ in range(3)]
    overwritten.overwrite_with_gradient = True
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        left = Optimizer().with_gradients([tf.constant(2.0), None, tf.constant(3.0)], variables)
    assert ids(left) == [id(ordinary)]
    np.testing.assert_array_equal(variables, [1, 1, 3])


@probes("decay_exclusion")
def test_the_names_excluded_from_decay_make_one_pattern():
    optimizer = keras.optimizers.SGD(weight_decay=0.1)
    assert hooks.decay_exclusion(optimizer) is None
    optimizer.exclude_from_weight_decay(var_names=["bias", "gain"])
    pattern = hooks.decay_exclusion(optimizer)
    assert pattern.search("bias") and pattern.search("gain") and not pattern.search("kernel")


@probes("mapped_optimizers")
def test_only_an_optimizer_map_has_patterns():
    default, other = keras.optimizers.SGD(), keras.optimizers.SGD()
    mapped = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default, {"a.*": other}))
    by_function = keras.optimizers.MultiOptimizer(lambda variable: default)
    assert list(hooks.mapped_optimizers([default, by_function, mapped])) == [("a.*", other)]


@probes("settings_of")
def test_the_settings_hold_a_schedule_that_has_no_config():
    schedule = keras.optimizers.schedules.LearningRateSchedule()
    for rate in (schedule, 0.5):
        settings = hooks.settings_of(keras.optimizers.SGD(rate, clipnorm=2.0))
        assert (settings["learning_rate"], settings["clipnorm"]) == (rate, 2.0)
    with pytest.raises(NotImplementedError):
        OptimizerHooks(schedule).get_config()
