"""Each question to the call stack, asked from inside stock Keras and TensorFlow."""

import collections
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored

from tf_sparse.compat import call_stack
from tf_sparse.compat.call_stack import Mapping

probes = pytest.mark.probes
X = np.ones((4, 2), "float32")


class Asker:
    """Asks a question each time that it is called, and passes its argument on."""

    def __init__(self, question):
        self.question, self.answers = question, []

    def __call__(self, value=None):
        self.answers.append(self.question())
        return value

    def during(self, action, *args, **kwargs):
        self.answers = []
        action(*args, **kwargs)
        assert self.answers
        return self.answers


def asking_variable(ask):
    """Returns a variable that asks whenever it is read or assigned."""

    class Variable(keras.Variable):
        @property
        def value(self):
            return ask(super().value)

        def assign(self, value):
            return super().assign(ask(value))

    return Variable(np.ones((2, 2), "float32"))


def asking_model(ask):
    """Returns a model that asks whenever it is called, and whenever a weight is used."""

    class Layer(keras.Layer):
        def build(self, shape):
            self.first, self.second = asking_variable(ask), asking_variable(ask)

        def call(self, x):
            return ask(x) @ self.first @ self.second

        def get_config(self):
            return {}

    return keras.Sequential([keras.Input((2,)), Layer()])


def traced(function):
    return tf.function(function, autograph=False).get_concrete_function()


def ask_all():
    return types.SimpleNamespace(
        by_loop=call_stack.called_by_keras_loop(),
        in_loop=call_stack.in_keras_loop(),
        peeking=call_stack.keras_is_peeking_at_a_batch(),
        iterator=call_stack.calling_epoch_iterator(),
        models=list(call_stack.calling_models()),
        fits=call_stack.running_fits(),
        exporting=call_stack.exporting(),
        epoch_iterator=call_stack.variable_of_fit("epoch_iterator"),
        callbacks=call_stack.callbacks_of_fit(),
        model=call_stack.variable_of_fit("self"),
    )


@pytest.fixture(scope="module")
def loops():
    """The answers in each method of a strategy, in a step and in a callback, for each loop."""
    strategy, answers = mirrored(2), collections.defaultdict(list)

    def asking(place, method=lambda *args: None):
        @tf.autograph.experimental.do_not_convert
        def ask(*args, **kwargs):
            answers[loop, place].append(ask_all())
            return method(*args, **kwargs)

        return ask

    class Model(keras.Sequential):
        def train_step(self, data):
            asking("step")()
            return super().train_step(data)

    with strategy.scope():
        model = Model([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
    for name in ("run", "reduce", "scope", "experimental_distribute_dataset"):
        setattr(strategy, name, asking(name, getattr(strategy, name)))
    callback = keras.callbacks.LambdaCallback(on_epoch_end=asking("callback"))
    actions = {
        "fit": lambda: model.fit(X, X, epochs=2, verbose=0, callbacks=[callback]),
        "evaluate": lambda: model.evaluate(X, X, verbose=0),
        "predict": lambda: model.predict(X, verbose=0),
        "custom": lambda: traced(lambda: strategy.reduce("MEAN", strategy.run(lambda: 1.0), None)),
    }
    for loop in actions:
        actions[loop]()
    return types.SimpleNamespace(answers=dict(answers), model=model, callback=callback)


@probes("called_by_keras_loop")
def test_only_keras_loops_count_as_callers_of_a_strategy(loops):
    for loop in ("fit", "evaluate", "predict"):
        for method in ("run", "experimental_distribute_dataset"):
            assert all(answer.by_loop for answer in loops.answers[loop, method])
    for place in [("custom", "run"), ("custom", "reduce"), ("fit", "step"), ("fit", "callback")]:
        assert not any(answer.by_loop for answer in loops.answers[place])


@probes("in_keras_loop")
def test_all_that_a_keras_loop_calls_is_inside_it(loops):
    for loop in ("fit", "evaluate", "predict"):
        assert {answer.in_loop for answer in loops.answers[loop, "run"]} == {True}
    assert {answer.in_loop for answer in loops.answers["custom", "run"]} == {False}


@probes("keras_is_peeking_at_a_batch")
def test_keras_peeks_at_a_batch_only_before_the_first_step(loops):
    first, *later = loops.answers["fit", "reduce"]
    assert first.peeking and sum(answer.peeking for answer in loops.answers["fit", "scope"]) == 1
    assert later and not any(answer.peeking for answer in later)
    assert not loops.answers["custom", "reduce"][0].peeking


@probes("calling_epoch_iterator", "variable_of_fit", "callbacks_of_fit")
def test_the_data_and_the_callbacks_of_fit_are_found(loops):
    (distributing,) = loops.answers["fit", "experimental_distribute_dataset"]
    in_callback = loops.answers["fit", "callback"][0]
    (in_scope,) = (answer for answer in loops.answers["fit", "scope"] if answer.peeking)
    assert distributing.iterator is in_callback.epoch_iterator is not None
    assert in_callback.iterator is None
    assert loops.callback in in_callback.callbacks
    assert in_scope.callbacks == [loops.callback] and in_scope.model is loops.model
    assert loops.answers["evaluate", "run"][0].epoch_iterator is None


@probes("running_fits")
def test_a_fit_has_one_token_for_as_long_as_it_runs(loops):
    def fit():
        return call_stack.running_fits()

    first, second = loops.answers["fit", "callback"]
    assert len(first.fits) == 1 and first.fits == second.fits
    assert loops.answers["evaluate", "run"][0].fits == fit() == []


@probes("calling_models")
def test_the_model_that_is_fitted_or_saved_is_found(loops, tmp_path):
    assert set(loops.answers["fit", "run"][0].models) == {loops.model}
    assert loops.answers["custom", "run"][0].models == []
    model = asking_model(ask := Asker(lambda: set(call_stack.calling_models())))
    for method in (model.save_weights, model.load_weights):
        assert all(found == {model} for found in ask.during(method, tmp_path / "a.weights.h5"))


@probes("exporting")
def test_exporting_is_told_from_training(loops, tmp_path):
    ask, module = Asker(call_stack.exporting), tf.Module()
    module.serve = tf.function(lambda x: ask(x), [tf.TensorSpec([])], autograph=False)
    assert all(ask.during(tf.saved_model.save, module, str(tmp_path / "module")))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: ask(x))])
    assert all(ask.during(model.export, tmp_path / "model", verbose=False))
    assert not any(ask.during(traced, lambda: model(X)))
    assert not any(answer.exporting for found in loops.answers.values() for answer in found)


@probes("calling_optimizers", "optimizer_is_applying")
def test_optimizers_are_found_innermost_first():
    ask = Asker(lambda: (list(call_stack.calling_optimizers()), call_stack.optimizer_is_applying()))
    variable, inner = asking_variable(ask), keras.optimizers.SGD(momentum=0.5)
    wrapper = keras.optimizers.LossScaleOptimizer(inner)
    for method, arguments, applies in [
        (wrapper.build, [[variable]], False),
        (wrapper.apply, [[tf.ones((2, 2))], [variable]], True),
    ]:
        answers = ask.during(method, *arguments)
        assert {(found[-1], applying) for found, applying in answers} == {(wrapper, applies)}
        assert any(found[0] is inner for found, _ in answers)

    def apply(self):
        variable.numpy()

    assert ask.during(apply, object())[0] == ([], False)


@probes("stock_optimizer_is_storing")
def test_a_stock_wrapper_stores_the_variables_of_its_optimizers():
    ask, inner, store = Asker(call_stack.stock_optimizer_is_storing), keras.optimizers.SGD(), {}
    inner.state = asking_variable(ask)
    wrapper = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner))
    wrapper.build([keras.Variable(1.0)])
    assert all(ask.during(wrapper.save_own_variables, store))
    assert all(ask.during(wrapper.load_own_variables, store))
    assert not any(ask.during(inner.state.numpy))


@probes("overwriting_with_gradients")
def test_an_optimizer_assigns_gradients_backwards_and_without_unscaling():
    class Noting(keras.Variable):
        def assign(self, value):
            calls.append((self, value, call_stack.overwriting_with_gradients(self)))

    calls, variables, gradients = [], [Noting(0.0), Noting(0.0)], [1.0, 2.0]
    for variable in variables:
        variable.overwrite_with_gradient = True
    optimizer = keras.optimizers.Adam(loss_scale_factor=8.0)
    optimizer.apply(gradients, variables)
    variables[0].assign(3.0)
    assert [value for _, value, _ in calls] == [2.0, 1.0, 3.0] and calls[2][2] is None
    for _, _, (caller, pairs) in calls[:2]:
        assert caller is optimizer
        assert [(g, id(v)) for g, v in pairs] == [(1.0, id(variables[0])), (2.0, id(variables[1]))]


@probes("weights_being_set")
def test_all_the_values_of_set_weights_are_known_at_the_first():
    model = asking_model(ask := Asker(call_stack.weights_being_set))
    values = [np.zeros((2, 2)), np.ones((2, 2))]
    pairs = ask.during(model.set_weights, values)[0]
    assert [id(variable) for variable, _ in pairs] == list(map(id, model.weights))
    assert [id(value) for _, value in pairs] == list(map(id, values))
    assert not any(ask.during(model.weights[0].assign, values[0]))


@probes("running_get_weights")
def test_each_get_weights_has_one_token():
    model = asking_model(ask := Asker(call_stack.running_get_weights))
    (first,), (second,) = (set(ask.during(model.get_weights)) for _ in range(2))
    assert first[0] is not second[0] and first[1] is second[1] is model
    assert not any(ask.during(model.weights[0].numpy))


@probes("called_by")
def test_a_sharded_store_closes_itself_between_files(tmp_path):
    answers = []

    class Layer(keras.Layer):
        def save_own_variables(self, store):
            close = store.close
            store.close = lambda: (close(), answers.append(call_stack.called_by(store)))
            store["0"] = store["1"] = np.zeros(200, "float32")

    model = keras.Sequential([Layer()])
    model.built = True
    model.save_weights(tmp_path / "a.weights.json", max_shard_size=1000 / 2**30)
    assert answers == [True, False]


@probes("running_file_operation")
def test_any_thread_sees_a_save_or_load_run_until_keras_returns(tmp_path):
    def ask_in_thread(is_running):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(is_running).result()

    class Layer(keras.Layer):
        def save_own_variables(self, store):
            self.is_running = call_stack.running_file_operation()
            self.was_running = ask_in_thread(self.is_running)

        load_own_variables = save_own_variables

    model = keras.Sequential([layer := Layer()])
    model.built = True
    for method in (model.save_weights, model.load_weights):
        layer.was_running = None
        method(tmp_path / "a.weights.h5")
        assert layer.was_running is True and ask_in_thread(layer.is_running) is False
    assert call_stack.running_file_operation() is None


@probes("writing_legacy_file")
def test_the_old_format_is_told_from_the_new(tmp_path):
    model = asking_model(ask := Asker(call_stack.writing_legacy_file))
    assert all(ask.during(model.save, tmp_path / "a.h5"))
    assert not any(ask.during(model.save_weights, tmp_path / "a.weights.h5"))


@probes("drawing_for_tensorboard", "drawing_an_image")
@pytest.mark.parametrize("images", [False, True])
def test_histograms_are_told_from_images(tmp_path, images):
    ask = Asker(lambda: (call_stack.drawing_for_tensorboard(), call_stack.drawing_an_image()))
    model = asking_model(ask)
    board = keras.callbacks.TensorBoard(tmp_path, 1, write_graph=False, write_images=images)
    board.set_model(model)
    assert set(ask.during(board.on_epoch_end, 0)) == {(True, False), (True, images)}
    assert set(ask.during(model.get_weights)) == {(False, False)}


@probes("function_that_picks_rows")
@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda w: tf.nn.embedding_lookup([w, w], [1]), "embedding_lookup"),
        (lambda w: tf.gather(w, [1]), "gather"),
        (lambda w: tf.concat([w, w], 0), "concat"),
        (lambda w: tf.matmul(X, w), "matmul"),
        (lambda w: keras.ops.take(w, [1], axis=0), "take"),
        (lambda w: tf.einsum("ab,cb->ac", X, w), "einsum"),
        (lambda w: keras.ops.einsum("ab,cb->ac", X, w), "einsum"),
        (tf.reduce_sum, None),
        (keras.ops.square, None),
    ],
)
def test_functions_that_pick_rows_are_named(use, name):
    names, question = set(), call_stack.function_that_picks_rows

    def convert(self, dtype=None, name=None):
        names.add(question())
        return self.value.read_value()

    class Variable(keras.Variable):
        # The search ends at the first frame of a user's, so this one must pass for the package's.
        __tf_tensor__ = types.FunctionType(
            convert.__code__,
            {"__name__": "tf_sparse.probe"},
            None,
            (None, None),
            convert.__closure__,
        )

    use(Variable(X[:2]))
    assert names == {name}


@probes("vectorized_mapping", "Mapping")
def test_a_vectorized_map_is_found_with_what_lies_between():
    ask = Asker(call_stack.vectorized_mapping)

    def mapped(body):
        return set(ask.during(traced, lambda: tf.vectorized_map(body, tf.ones([2]))))

    assert mapped(ask) == {Mapping.DIRECTLY_INSIDE}
    assert mapped(lambda x: tf.cond(x > 0, lambda: ask(x), lambda: x)) == {Mapping.NESTED_INSIDE}
    assert mapped(tf.function(lambda x: ask(x), autograph=False)) == {Mapping.NESTED_INSIDE}
    assert set(ask.during(traced, lambda: tf.map_fn(ask, tf.ones([2])))) == {Mapping.OUTSIDE}


@probes("recomputing")
@pytest.mark.parametrize("wrap", [tf.recompute_grad, keras.remat])
def test_only_the_second_forward_pass_is_a_recomputation(wrap):
    ask, x = Asker(call_stack.recomputing), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = wrap(lambda x: 2 * ask(x))(x)
    assert ask.answers == [False]
    assert ask.during(tape.gradient, y, x) == [True]


@probes("in_parallel_dataset_function")
@pytest.mark.parametrize("calls", [None, 2])
def test_parallel_stages_are_told_from_serial_ones(calls):
    ask, data = Asker(call_stack.in_parallel_dataset_function), tf.data.Dataset.range(2)
    for stage, function in [(data.map, lambda x: ask(x)), (data.interleave, lambda _: ask(data))]:
        function = tf.autograph.experimental.do_not_convert(function)
        assert set(ask.during(stage, function, num_parallel_calls=calls)) == {calls is not None}


@probes("model_asking_about_xla")
def test_a_layer_learns_which_model_asks_about_xla():
    ask = Asker(call_stack.model_asking_about_xla)

    class Layer(keras.layers.Identity):
        supports_jit = property(lambda self: ask(True), lambda self, value: None)

    model = keras.Sequential([keras.Sequential([layer := Layer()])])
    assert set(ask.during(model.compile, jit_compile=True)) == {model}
    assert ask.during(lambda: layer.supports_jit) == [None]


@probes("making_predict_function")
def test_an_uncompiled_model_asks_about_xla_while_it_makes_its_predict_function(monkeypatch):
    ask = Asker(call_stack.making_predict_function)
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda model: ask(False))
    model = keras.Sequential([keras.layers.Identity()])
    assert ask.during(model.make_predict_function) == [True]
    assert set(ask.during(model.compile)) == {False}


@probes("origin_of_op", "Origin")
def test_the_gradient_of_an_op_is_told_from_other_ops():
    module, origins = {"__name__": "asker", "call_stack": call_stack}, {}
    exec("def ask(node, to): to[node.op] = call_stack.origin_of_op('asker'); return False", module)
    ours = eval("lambda x: tf.exp(x)", {"__name__": "tf_sparse.some", "tf": tf})

    def body():
        x = tf.constant(1.0)
        with tf.xla.experimental.jit_scope(functools.partial(module["ask"], to=origins)):
            with tf.GradientTape() as tape, tf.name_scope("layer"):
                tape.watch(x)
                y = tf.raw_ops.Sin(x=x) + ours(tf.constant(1.0)) + x
            tape.gradient(y, x)

    traced(body)
    assert origins["Sin"] == (False, False, None) and origins["Exp"] == (True, False, None)
    assert origins["Cos"] == (False, True, "layer") and origins["AddN"] == (False, True, None)


@probes("projecting_for_tensorboard")
@pytest.mark.parametrize("frequency", [0, 1])
def test_tensorboard_asks_a_layer_for_its_config_and_is_seen_to_project(tmp_path, frequency):
    answers = []

    class Asked(keras.layers.Identity):
        def get_config(self):
            answers.append(call_stack.projecting_for_tensorboard())
            return super().get_config()

    ids = keras.Input(())
    keras.callbacks.TensorBoard(tmp_path, embeddings_freq=frequency).set_model(
        keras.Model(ids, Asked()(ids))
    )
    assert set(answers) == {bool(frequency)} and not call_stack.projecting_for_tensorboard()
