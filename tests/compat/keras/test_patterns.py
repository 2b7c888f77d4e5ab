import keras
import pytest

from tf_sparse.compat.keras import patterns

probes = pytest.mark.probes


@probes("decay_exclusion")
def test_the_names_excluded_from_decay_make_one_pattern():
    optimizer = keras.optimizers.SGD(weight_decay=0.1)
    assert patterns.decay_exclusion(optimizer) is None
    optimizer.exclude_from_weight_decay(var_names=["bias", "gain"])
    pattern = patterns.decay_exclusion(optimizer)
    assert pattern.search("bias") and pattern.search("gain") and not pattern.search("kernel")


@probes("mapped_optimizers")
def test_only_an_optimizer_map_has_patterns():
    default, other = keras.optimizers.SGD(), keras.optimizers.SGD()
    mapped = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default, {"a.*": other}))
    by_function = keras.optimizers.MultiOptimizer(lambda variable: default)
    assert list(patterns.mapped_optimizers([default, by_function, mapped])) == [("a.*", other)]
