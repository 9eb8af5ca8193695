"""Float64 takes over the elements whose errors might show, and no others."""

import pytest

from harness import DEVICE, assert_same_bits, current_gpu, each, normal
from matmul_checks import SPLITTING, check, operands
from rafters.core.device import GPUS
from rafters.core.tuning import tuning

IN_FLOAT16 = [*SPLITTING, "cuda.fp16x3"]
SIDE = 300 if DEVICE == "cuda" else 70
each_splitting, each_repairing = each(IN_FLOAT16), each([*IN_FLOAT16, "cuda.bf16x6"])


def rounded_once(a, b, backend):
    """Which elements are. A float32 sum is, by chance, in about half of them."""
    return check(a, b, backend) == (a.double() @ b.double()).float()


def assert_left_alone(same):
    assert same.float().mean() < 0.9


def periodic(a, b):
    a[::2], b[:, ::2] = a[::2] * 1e-6, b[:, ::2] * 1e-6
    return a, b


HARMLESS = {
    "normal": lambda a, b: (a, b),
    "uniform": lambda a, b: (a.uniform_(), b.uniform_()),
    "rectified": lambda a, b: (a.relu(), b.relu()),
    "attention": lambda a, b: ((3 * a).softmax(-1), b),
    "every other line is faint": periodic,
}


@pytest.mark.sweep(most=None if DEVICE == "cuda" else 1)
@each_repairing
@pytest.mark.parametrize("data", HARMLESS)
def test_usual_data_is_not_summed_twice(backend, data):
    same = rounded_once(*HARMLESS[data](*operands(128, 128, 1024)), backend)
    assert_left_alone(same[1::2, 1::2])


@pytest.mark.sweep(most=None if DEVICE == "cuda" else 1)
@each([*IN_FLOAT16, "cuda.bf16x6", "cuda.tiled"])
@pytest.mark.parametrize("size", [2.0**-60, 1, 2.0**50])
def test_outliers_are_rounded_once(backend, size):
    """Its sum nearly cancels, so that its error would be large against the whole result."""
    for row, column in [(0, 0), (SIDE - 1, SIDE - 1), (33, 64), (65, 7)]:
        a, b = operands(SIDE, SIDE, 256)
        b[:, column] -= 0.99 * a[row] * (a[row] @ b[:, column]) / (a[row] @ a[row])
        a[row], b[:, column] = a[row] * 100, b[:, column] * 100
        same = rounded_once(a * size, b * size, backend)
        assert same[row, column]
        assert_left_alone(same[row])


@each_repairing
def test_a_batch_has_one_outlier_threshold_from_real_elements(backend):
    """The largest rows and the largest columns are in different matrices, and meet nowhere."""
    a, b = normal(3, 40, 256), normal(3, 256, 40)
    a[0], b[1] = a[0] * 100, b[1] * 100
    a[2, 3:7], b[2, :, 30:34] = a[2, 3:7] * 40, b[2, :, 30:34] * 40
    same = rounded_once(a, b, backend)
    assert same[2, 3:7, 30:34].all()
    assert_left_alone(same[:2])


@each_repairing
def test_a_small_result_is_all_outliers(backend):
    assert rounded_once(*operands(5, 7, 256), backend).all()


@pytest.mark.sweep(most=None if DEVICE == "cuda" else 1)
@each_splitting
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("count", [2, 40, SIDE])
def test_a_term_that_dwarfs_others_of_one_sign(backend, sign, count):
    """In single elements, in whole tiles, and everywhere. The last lines hold the largest sums."""
    a, b = operands(SIDE + 32, SIDE + 32, 256, data="uniform")
    a[:count, 16], b[16, :count] = 300 * (1 + a[:count, 16]), 300 * (1 + b[16, :count])
    a[SIDE:], b[:, SIDE:] = a[SIDE:] * 1e4, b[:, SIDE:] * 1e4
    same = rounded_once(a * sign, b, backend)
    assert same[:count, :count].all()
    assert_left_alone(same[SIDE:, SIDE:])


@each_splitting
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1000, 900), (2040, 2001)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_few_elements_in_every_tile(backend, shape, transposed, monkeypatch):
    """So many that whole panels are summed, narrow ones and wide ones. The rest keep their bits."""
    monkeypatch.setattr(tuning(current_gpu(), "matmul"), "takeover_fmas", 2**63)
    a, b = operands(*shape, 520)
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    a[:, 0], b[0] = 0, 0
    a[::8, 0] = 1000  # its tiles are then promoted as often as below
    before = check(a, b, backend)
    a[::8, 0] = 2.0**40
    same = rounded_once(a, b, backend)
    assert same[::8].float().mean() > 0.999
    assert_left_alone(same[1::8])
    assert_same_bits(check(a, b, backend)[1::8], before[1::8])


@each(["triton.mma", "triton.double"])
def test_blackwells_float64_tile(backend, monkeypatch):
    """A row of infinities is repaired in every tile that it crosses."""
    tile = tuning(GPUS["B200"], "matmul").triton_double_tile
    monkeypatch.setattr(tuning(current_gpu(), "matmul"), "triton_double_tile", tile)
    a, b = operands(SIDE, SIDE, 256)
    a[SIDE - 3, 5] = float("inf")
    assert check(a, b, backend)[SIDE - 3].isinf().all()
