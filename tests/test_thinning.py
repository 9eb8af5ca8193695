"""`make test` keeps each value of a sweep."""

import itertools

from thinning import covering


def test_few_cases_cover_every_value():
    axes = {"dtype": "abc", "width": range(8), "log": (False, True)}
    cases = [set(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    chosen = [cases[i] for i in covering(cases, seed="name")]
    assert len(chosen) == 8
    assert set().union(*chosen) == set().union(*cases)
    assert [sum(("log", flag) in case for case in chosen) for flag in (False, True)] == [4, 4]
