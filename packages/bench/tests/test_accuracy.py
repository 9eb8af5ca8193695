"""The error measure that every kernel test rests on must itself notice faults."""

import math

import pytest
import torch

from rafters.bench.accuracy import relative_error, tolerance

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("result", "oracle", "expected"),
    [
        ([1.0, 4.0], [2.0, 4.0], 0.25),
        ([0.0, 0.0], [1e-6, 1e-6], 1.0),  # an absolute tolerance would pass this
        ([NAN, -INF, 1.0], [NAN, -INF, 2.0], 0.5),
        ([0.0], [0.0], 0.0),
        ([NAN], [1.0], INF),
        ([1.0], [NAN], INF),
        ([INF], [-INF], INF),
        ([-INF], [-1e300], 0.0),  # beyond float32
        ([1.0], [1.0, 1.0], INF),
    ],
)
def test_relative_error(result, oracle, expected):
    assert (
        relative_error(torch.tensor(result), torch.tensor(oracle, dtype=torch.float64)) == expected
    )


def test_tolerance():
    assert tolerance(0.0, torch.float16) == 4 * 2**-10
    assert tolerance(0.25, torch.float32) == 0.5
    assert tolerance(0.25, torch.float32, gradient=True) == 0.75
