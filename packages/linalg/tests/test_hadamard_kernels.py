"""Every kernel matches SciPy's matrix in float64, on each of its schedules."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hadamard_checks import (
    FP8,
    check_quantization,
    check_rotation,
    check_transform,
    exact_rotation,
    random_base,
    random_signs,
)
from harness import (
    DEVICE,
    DTYPES,
    assert_same_bits,
    each,
    each_dtype,
    each_family,
    few_or_all,
    normal,
)
from rafters.linalg import hadamard_quantize, hadamard_rotate, hadamard_transform

F32, F16, BF16 = DTYPES
ON_GPU = DEVICE == "cuda"
each_tile = each(["cuda.tile", "triton.tile", "torch"])


def ragged_rows(width):
    """Enough for several tiles, the last of them partial."""
    return max((40_000 if ON_GPU else 3000) // width, 1) + 2


@pytest.mark.sweep
@each_tile
@each_dtype
@pytest.mark.parametrize("bits", range(16))
@pytest.mark.sized_for_hopper
def test_powers_of_two_in_one_pass(backend, dtype, bits):
    check_transform(normal(ragged_rows(2**bits), 2**bits, dtype=dtype), backend, 0.3)


@pytest.mark.sweep
@each(["cuda.cluster"])
@each_dtype
@pytest.mark.parametrize("rows", [1, 30, 60, 150])  # each gets another size of cluster
@pytest.mark.parametrize("bits", [12, 14, 15, 16, 17, 18])
def test_clusters(backend, dtype, rows, bits):
    check_transform(normal(rows, 2**bits, dtype=dtype), backend, 2**-8)


@each(["cuda.passes", "triton.passes"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (2**14, F32),
        (2**16, BF16),
        (12 * 2**12, F16),  # a pass for the base alone
        (20 * 2**14, BF16),  # the base, and one more bit
        (64, F32),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [(2**19, F16), (2**20, BF16), (2**22, F32), (28 * 2**17, F32)]
        ),
    ],
    ids=str,
)
def test_several_passes(backend, width, dtype):
    x, signs = normal(1 + ON_GPU, width, dtype=dtype), random_signs(width)
    check_rotation(x, backend, signs=signs, inverse=dtype == BF16)


@pytest.mark.gpu
@each(["auto", "triton"])
@pytest.mark.parametrize("width", [2**16, 2**19, 2**20, 2**20 - 3, 2**24])
def test_wide_rows(backend, width):
    check_transform(normal(3, width, dtype=BF16), backend)


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("width", [3, 12, 100, 1000, 4099, 20_000, 40_001])
def test_other_widths_are_padded_and_cut(backend, dtype, width):
    check_transform(normal(2, width, dtype=dtype), backend, -0.5)


REAL_WIDTHS = [1536, 3072, 3584, 5120, 7168, 14_336, 18_432, 28_672, 11_008, 13_696, 14_848]
# Each count of columns below 16; bases that are not symmetric; ever larger ones.
OTHER_WIDTHS = [12, 24, 80, 96, 192, 384, 44 * 32, 68 * 8, 2880, 13_824, 18_944, 244 * 4]


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("width", REAL_WIDTHS + OTHER_WIDTHS)
def test_widths_with_a_base(backend, dtype, width):
    if not ON_GPU and backend == "triton" and dtype != BF16 and width > 2000:
        pytest.skip("slow in the interpreter")
    check_rotation(normal(ragged_rows(width), width, dtype=dtype), backend)


@pytest.mark.sweep
@pytest.mark.gpu
@each(["cuda.tile"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("rows", [1, 301, 2500])  # persistent blocks: idle, by stride, by ticket
@pytest.mark.parametrize("width", [32_768, 28_672, 53_248, 18_944, 13_824, 7168, 2304])
@pytest.mark.sized_for_hopper
def test_many_rows(backend, dtype, rows, width):
    x = normal(rows, width, dtype=dtype)
    assert_same_bits(check_rotation(x, backend), hadamard_rotate(x, out=x, backend=backend))


@each(["cuda.wgmma"])
@pytest.mark.parametrize(
    ("order", "columns"), [(84, 32), (172, 64), (116, 128), (224, 128), (428, 32), (448, 64)]
)
def test_large_bases_on_wgmma(backend, order, columns):
    """With more tiles than blocks, in place, and in any layout."""
    size, dtype = order * columns, BF16 if order % 8 else F16
    base, signs = random_base(order, torch.int8), random_signs(3 * size)
    x = normal(401, 3 * size, dtype=dtype)
    x[5, size] = torch.inf
    for inverse in (False, True):
        options = {"block_size": size, "base": base, "signs": signs, "inverse": inverse}
        found = hadamard_rotate(x, **options, backend=backend)
        assert found.isfinite().sum() == x.numel() - size
        assert_same_bits(check_rotation(x[-200:], backend, **options), found[-200:])
    odd = x[6:9].T.contiguous().T
    assert_same_bits(hadamard_rotate(odd, **options, out=odd, backend=backend), found[6:9])
    check_quantization(x[:3], backend, 32, block_size=size, base=base)


@pytest.mark.gpu
@each(["cuda", "triton"])
@pytest.mark.parametrize("width", [29_568, 1044 * 4])  # orders 924 and 1,044
def test_a_huge_base_stays_accurate(backend, width):
    check_rotation(normal(4, width) + 1, backend)


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize(
    ("width", "block_size", "order", "other_dtype"),
    [
        (512, None, None, F32),
        (896, 128, None, BF16),
        (30, 2, None, torch.int64),
        (4096, None, 4, F16),
        (480, 160, 40, torch.int8),
        (3584, None, 28, torch.float64),
        (96, 32, 2, torch.int32),
        (24, 8, 1, torch.int16),
    ],
    ids=str,
)
def test_signs_blocks_a_callers_base_and_the_inverse(
    backend, dtype, width, block_size, order, other_dtype
):
    x = normal(5, width, dtype=dtype)
    base = random_base(order, other_dtype).T if order else None
    options = {"block_size": block_size, "signs": random_signs(width, other_dtype), "base": base}
    back = check_rotation(check_rotation(x, backend, **options), backend, **options, inverse=True)
    assert (back - x).abs().max() < 8 * torch.finfo(dtype).eps * x.abs().max()


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("width", [64, 4096, 5120, 65_536])
def test_there_is_one_rounding(backend, dtype, width):
    """A second would spoil a quarter of the results or so."""
    x = normal(2**14 // width + 1, width, dtype=dtype)
    result = hadamard_rotate(x, backend=backend)
    assert (result != exact_rotation(x).to(dtype)).float().mean() < 0.005


@pytest.mark.sweep
@each(["cuda", "triton"])
@each_dtype
@pytest.mark.parametrize("width", [1536, 7168, 16_384, 32_768, 2**17, 2**19])
def test_a_rows_result_does_not_depend_on_its_batch(backend, dtype, width):
    """Magnitudes vary, so that even sums of 16-bit values round."""
    if not ON_GPU and width > 1536:
        pytest.skip("slow in the interpreter")
    counts = (1, 20, 60, 300) if ON_GPU else (1, 3)
    x = (normal(counts[-1], width) * normal(width).mul(3).exp().clamp(max=1e3)).to(dtype)
    whole = hadamard_rotate(x, backend=backend)
    for rows in counts[:-1]:
        assert_same_bits(hadamard_rotate(x[:rows], backend=backend), whole[:rows])


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize(("dtype", "code"), [(BF16, FP8), (F16, torch.int8), (F32, FP8)], ids=str)
@pytest.mark.parametrize(
    ("width", "block_size", "group_size"),
    [
        (128, None, 128),
        (512, None, 32),
        (1024, None, 128),
        (896, 32, 128),  # a group of several blocks
        (896, 128, 896),  # a scale for each token
        (4096, None, 128),
        (4096, None, 4096),
        (3584, None, 128),
        (3584, None, 3584),
        (384, None, 96),
        (240, 16, 15),  # groups that straddle blocks
        (24, 1, 1),
        (32_768, None, 256),
        (65_536 + 1024, 1024, 65_536 + 1024),  # a group that no tile holds
        (2**16, None, 128),
    ],
)
def test_quantisation_is_that_of_the_separate_steps(
    backend, dtype, code, width, block_size, group_size
):
    rows = ragged_rows(width) if ON_GPU else 1 + 2 * (width < 5000)
    x = (normal(rows, width) * normal(rows, 1).exp().clamp(max=20)).to(dtype)
    x = x * normal(width).mul(2).exp().clamp(max=20).to(dtype)  # so that the order of sums shows
    signs = random_signs(width, dtype) if dtype != BF16 else None
    check_quantization(
        x, backend, group_size, code, dtype == F16, block_size=block_size, signs=signs
    )


@each_family
@pytest.mark.parametrize(
    ("dtype", "pow2_scale", "scales", "codes"),
    [
        (torch.int8, False, [1, 1e-4 / 127, 2], [127, 2, -4, 0, 0, 0, 0, 0, -127, 0, 2, 64]),
        (torch.int8, True, [1, 2**-20, 2], [127, 2, -4, 0, 0, 0, 0, 0, -127, 0, 2, 64]),
        (FP8, True, [0.5, 2**-22, 1], [256, 5, -7, 1, 0, 0, 0, 0, -256, 1, 3, 128]),
    ],
)
def test_quantisation_by_example(backend, dtype, pow2_scale, scales, codes):
    x = torch.tensor([127, 2.5, -3.5, 0.5, 0, 0, 0, 0, -254, 1, 3, 127], device=DEVICE)
    options = {"group_size": 4, "dtype": dtype, "pow2_scale": pow2_scale, "backend": backend}
    found = hadamard_quantize(x, block_size=1, **options)
    assert found[0].float().tolist() == codes
    assert found[1].tolist() == pytest.approx(scales, rel=1e-7)


@each(["cuda", "triton"])
@pytest.mark.parametrize("code", [FP8, torch.int8], ids=str)
def test_every_quotient_rounds_as_pytorchs(backend, code):
    """Each bfloat16 up to the peak, for peaks of every mantissa. Many quotients tie."""
    peaks = torch.arange(0x4300, 0x4380, 1 if ON_GPU else 31, dtype=torch.int16, device=DEVICE)
    bits = peaks[:, None] - torch.arange(4096, dtype=torch.int16, device=DEVICE)
    check_quantization(
        bits.view(BF16) * random_signs(4096, BF16), backend, 4096, code, block_size=1
    )


@each(["cuda"])
@pytest.mark.parametrize("code", [FP8, torch.int8], ids=str)
def test_every_scale_is_correctly_rounded(backend, code):
    x = (torch.arange(2**23, dtype=torch.int32, device=DEVICE) + 0x3F800000).view(F32)
    check_quantization(torch.stack([x, x / 2], 1), backend, 2, code, block_size=1)


@st.composite
def layouts(draw, shape, dtype):
    """A tensor of this shape, with its axes in any order in memory, gaps and an offset."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    strides, span = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = span
        span = span * shape[axis] + draw(st.sampled_from([0, 0, 1, 2, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 2, 4]))
    return normal(span + offset, dtype=dtype).as_strided(shape, strides, offset)


@each(["cuda", "cuda.passes", "triton", "torch"])
@settings(max_examples=few_or_all(6, 30 if ON_GPU else 15))
@given(data=st.data())
def test_any_layout(backend, data):
    size = data.draw(st.sampled_from([1, 2, 8, 20, 48, 128, 640, 2048, 2**14]))
    blocks = data.draw(st.sampled_from([1, 1, 3]))
    batch = data.draw(st.lists(st.integers(1, 3 if size < 2**14 else 1), max_size=3))
    shape, dtype = (*batch, blocks * size), data.draw(st.sampled_from(DTYPES))
    x, out = data.draw(layouts(shape, dtype)), data.draw(layouts(shape, dtype))
    signs = data.draw(st.none() | layouts(shape[-1:], data.draw(st.sampled_from([F32, dtype]))))
    if signs is not None:
        signs.copy_(random_signs(len(signs)))
    options = {"block_size": size, "signs": signs}

    group_size = data.draw(
        st.sampled_from([d for d in (1, 4, size, shape[-1]) if shape[-1] % d == 0])
    )
    check_quantization(x, backend, group_size, **options)
    options["inverse"] = data.draw(st.booleans())
    expected = check_rotation(x, backend, **options)
    memory = torch.tensor([], dtype=dtype, device=DEVICE).set_(out.untyped_storage()).fill_(777)
    assert_same_bits(hadamard_rotate(x, **options, out=out, backend=backend), expected)
    assert (memory != memory.new_tensor(777)).sum() == out.numel()
    expected = check_transform(x, backend)
    assert_same_bits(hadamard_transform(x, out=x, backend=backend), expected)
