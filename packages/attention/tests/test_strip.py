"""The CUDA kernels against the oracle: every option, every kind of split, and models' layers."""

import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from attention_checks import oracle, plain_call, random_call, random_wide_call
from harness import H100, current_gpu, each_dtype, few_or_all, normal
from rafters.attention.cuda.strip import cost, splits
from rafters.attention.cuda.strip.single_pass import launch as single_pass
from rafters.core.symbolic import specialized

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]


@pytest.mark.parametrize("seed", few_or_all([*range(9), *range(45, 63)], range(135)))
def test_random_options(seed, monkeypatch):
    """Two in three take any split that fits, and few parts, so that their blocks walk far."""
    rng = random.Random(seed)

    def any_split(problem, variant):
        problem_here = replace(problem, windows=specialized(problem.windows))
        shapes = splits.block_shapes(problem_here, variant)
        fitting = [*filter(None, (splits.splitter(problem, variant, shape) for shape in shapes))]
        split = rng.choice(fitting)(*rng.choice(splits.PREFETCH_AND_WAVES))
        if split.steps > 3 and rng.random() < 0.3:
            return split.tapered(rng.randint(1, 2))
        return split._replace(parts=min(split.parts, rng.randint(1, 3)))

    if seed >= 45:
        monkeypatch.setattr(cost, "best_split", any_split)
        monkeypatch.setattr(single_pass, "launches_if_faster", lambda *_: [])
    random_call(seed, for_cuda=True).check("cuda.strip")


@pytest.mark.parametrize("seed", range(few_or_all(12, 36)))
def test_random_options_with_wide_values(seed):
    random_wide_call(seed).check("cuda.strip")


@pytest.mark.sweep(by=())
@each_dtype
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("shape", "size", "dilation"),
    [
        ((2, 56, 56, 2, 32), 7, 1),
        ((2, 56, 56, 2, 32), 7, 8),
        ((70, 14, 14, 8, 32), 7, 1),
        ((3, 37, 45, 3, 64), 7, 1),
        ((2, 45, 51, 2, 32), 13, 1),
        ((3, 23, 27, 4, 128), 5, 1),
        ((3, 23, 27, 4, 72), 3, 1),
        ((9, 56, 56, 2, 20), 7, 1),
        ((70, 14, 14, 3, 24), 7, 1),
        ((2, 3000, 2, 64), 65, 3),
        ((2, 9, 14, 19, 2, 32), 3, 1),
    ],
    ids=str,
)
def test_layers(shape, size, dilation, biased, dtype):
    bias = {"rpb": normal(shape[-2], *[2 * size - 1] * (len(shape) - 3))} if biased else {}
    plain_call(shape, size, dtype, dilation=dilation, **bias).check("cuda.strip")


@pytest.mark.parametrize(
    ("dtype", "side"), [(torch.float32, 28), (torch.float32, 14), (torch.bfloat16, 28)], ids=str
)
def test_wide_values_in_an_upsampler(dtype, side):
    """The boxes of queries at the borders fill the registers."""
    call = plain_call((20, side, 2 * side, 2, 64), 9, dtype, dilation=(1, 2))
    call.arguments["value"], call.grads[0] = normal(2, 20, side, 2 * side, 2, 192, dtype=dtype)
    call.check("cuda.strip")


@pytest.mark.parametrize(("grid", "size"), [((8, 18, 21), (5, 7, 7)), ((11, 13, 17), (3, 5, 5))])
@pytest.mark.parametrize("wrap", [False, True])
def test_each_pass_of_a_volume_has_its_own_order_of_axes(grid, size, wrap, monkeypatch):
    monkeypatch.setattr(single_pass, "launches_if_faster", lambda *_: [])
    options = {"rpb": normal(2, *(2 * k - 1 for k in size)), "wrap": (False, False, wrap)}
    plain_call((2, *grid, 2, 32), size, torch.float16, **options).check("cuda.strip")


@pytest.mark.sweep(by=())
@each_dtype
@pytest.mark.parametrize("scale", [3.0, 0.5])
def test_an_online_softmax_of_huge_logits(dtype, scale):
    """Every other row of queries is huge, so each warp has both kinds."""
    call = plain_call((1, 20, 21, 1, 32), 9, dtype, scale=scale)
    for name, factor in (("query", 256), ("key", 1 / 64)):
        call.arguments[name] = ((call.arguments[name] * 40).round() * factor).to(dtype)
    call.arguments["query"][:, ::2] /= 2**15
    ours, exact = call.on("cuda.strip"), call.results(oracle, torch.float64)
    assert_close(ours["out"].double(), exact["out"], atol=0.03, rtol=0)
    assert_close(ours["lse"].double(), exact["lse"], atol=1e-5, rtol=1e-6)
    assert all(x.isfinite().all() for x in ours.values())


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 45, 51, 2, 64), 13),
        ((1, 40, 43, 2, 32), 17),
        ((1, 900, 2, 32), 150),
        ((1, 9, 14, 19, 2, 32), 5),
    ],
    ids=str,
)
def test_the_widest_windows(shape, size):
    if current_gpu().shared_bytes_per_sm < H100.shared_bytes_per_sm:
        pytest.skip("needs an H100's shared memory")
    rpb = normal(shape[-2], *[2 * size - 1] * (len(shape) - 3))
    plain_call(shape, size, torch.bfloat16).check("cuda.strip")
    plain_call(shape, size, torch.float16, rpb=rpb).check("cuda.strip")
