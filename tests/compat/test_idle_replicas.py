"""A last batch that leaves one of two mirrored replicas without examples."""

import idle_models
import pytest
from helpers import mirrored


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}])
def test_an_idle_replica_spoils_nothing(options):
    data = idle_models.batches(range(5), 4)
    found = idle_models.outcome(mirrored(2), data, **options)
    idle_models.assert_sound(found, [[[0, 1], [2, 3]], [[4]]])
