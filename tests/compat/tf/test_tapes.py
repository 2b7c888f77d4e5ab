import pytest
import tensorflow as tf

from tf_sparse.compat.tf import tapes

probes = pytest.mark.probes


@probes("tape_is_recording")
def test_a_tape_records_while_it_is_open_and_not_paused():
    assert not tapes.tape_is_recording()
    with tf.GradientTape() as tape:
        assert tapes.tape_is_recording()
        with tape.stop_recording():
            assert not tapes.tape_is_recording()


@probes("has_tangents")
def test_only_what_forward_mode_follows_has_tangents():
    x, other = tf.constant(1.0), tf.constant(2.0)
    with tf.autodiff.ForwardAccumulator(x, tf.constant(1.0)):
        assert tapes.has_tangents([other, 2 * x]) and not tapes.has_tangents([other])
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert not tapes.has_tangents([x])


@probes("tapes_are_paused")
def test_tapes_are_paused_only_in_the_first_pass_of_a_recomputation():
    answers, x = [], tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert not tapes.tapes_are_paused()
        y = tf.recompute_grad(lambda x: answers.append(tapes.tapes_are_paused()) or 2 * x)(x)
    tape.gradient(y, x)
    assert answers == [True, False] and not tapes.tapes_are_paused()


@probes("is_at_most_first_order")
def test_nested_and_persistent_tapes_are_of_higher_order():
    x = tf.constant(1.0)
    assert tapes.is_at_most_first_order(x)
    with tf.GradientTape() as outer:
        outer.watch(x)
        assert tapes.is_at_most_first_order(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            assert not tapes.is_at_most_first_order(x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        assert not tapes.is_at_most_first_order(x)


@probes("may_differentiate_again")
def test_only_nested_and_persistent_tapes_may_differentiate_again():
    x, other = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as outer:
        outer.watch([x, other])
        assert not tapes.may_differentiate_again([x, other])
        with tf.GradientTape() as inner:
            inner.watch(x)
            assert tapes.may_differentiate_again([other, x])
            assert not tapes.may_differentiate_again([other])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        assert tapes.may_differentiate_again([x])


@probes("record_on_tapes")
def test_a_record_replaces_the_gradient_that_the_tape_had():
    x, other = tf.constant(1.0), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch([x, other])
        y = 2 * x
        tapes.record_on_tapes([y], [other], lambda gradient: [5 * gradient])
    assert tape.gradient(y, [x, other]) == [None, 5]


@probes("register_while_alive")
def test_a_gradient_is_registered_until_it_is_freed():
    def differentiate():
        with tf.compat.v1.get_default_graph().gradient_override_map({"Identity": name}):
            y = tf.identity(x := tf.constant(1.0))
        return tf.gradients(y, x)[0]

    def gradient(upstream):
        return 5 * upstream

    name = tapes.register_while_alive(gradient)
    assert tapes.register_while_alive(gradient) != name
    assert tf.function(differentiate, autograph=False)() == 5
    del gradient
    with pytest.raises(LookupError, match="No gradient defined"):
        tf.function(differentiate, autograph=False)()
