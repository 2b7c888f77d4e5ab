import itertools

from sampling import covering

GRID = [dict(zip("abc", case, strict=True)) for case in itertools.product(range(5), "xyz", [0, 1])]


def test_every_value_is_kept_in_as_few_cases_as_can_be():
    kept = [GRID[number] for number in covering(GRID, {})]
    assert len(kept) == 5
    for name in "abc":
        assert {case[name] for case in kept} == {case[name] for case in GRID}


def test_all_cases_of_a_named_value_are_kept():
    kept = [GRID[number] for number in covering(GRID, {"b": ["y"]})]
    assert sorted(case["b"] for case in kept) == ["x", *["y"] * 10, "z"]
