"""What the CUDA kernels serve, compile and keep in shared memory. None of this needs a GPU."""

import random

import pytest
import torch

from attention_checks import chosen_on, keys_of, meta, problems_on
from harness import A100, H100, SMALL_AMPERE, rarely
from rafters.attention.cuda.strip import launch as strip
from rafters.attention.cuda.strip.single_pass.tiling import axis_of
from rafters.attention.cuda.strip.splits import Split
from rafters.attention.cuda.strip.variants import longest_halo
from rafters.attention.window import Window
from rafters.bench.kernels import resource_usage

F32 = torch.float32
MASK = meta(1, 9, dtype=torch.bool)


def launches(q, size, gpu=H100, *, biased=False, dilation=1, wrap=False):
    rpb = meta(q.shape[-2], *[2 * size - 1] * (q.ndim - 3), dtype=F32) if biased else None
    forward, backward = problems_on(gpu, (q, q, q, rpb, None, None, None), size, dilation, wrap)
    return strip.forward(forward) + strip.backward(backward)


def chosen(name, q, size, gpu=H100, *, v=None, mask=None):
    return set(chosen_on(gpu, name, (q, q, q if v is None else v, None, mask, None, None), size))


@pytest.mark.parametrize(
    ("q", "size", "gpu", "expected"),
    [
        (meta(128, 56, 56, 2, 32), 7, H100, "cuda.strip"),
        (meta(8, 128, 128, 8, 64), 13, H100, "cuda.strip"),
        (meta(4, 256, 256, 4, 128, dtype=F32), 5, H100, "cuda.strip"),
        (meta(1, 573, 184, 320, 1, 64), 3, H100, "cuda.strip"),
        (meta(4, 8192, 8, 128), 49, H100, "cuda.strip"),
        (meta(4, 90, 181, 16, 72), 3, H100, "cuda.strip"),
        (meta(1, 32, 68, 120, 8, 64), (3, 5, 5), H100, "cuda.strip"),
        (meta(32, 24, 10, 19, 4, 16, dtype=F32), (3, 5, 5), H100, "triton.halo"),
        (meta(2, 32, 14, 14, 2).movedim(1, -1), 7, H100, "triton.halo"),
        (meta(128, 56, 56, 2, 32), 7, A100, "cuda.strip"),
    ],
)
def test_auto_takes_what_measured_faster(q, size, gpu, expected):
    assert chosen("cuda", q, size, gpu) == {"cuda.strip"}
    assert chosen("auto", q, size, gpu) == {expected}


@pytest.mark.parametrize(
    ("q", "size", "options", "reason"),
    [
        (meta(1, 9, 1, 30), 3, {}, "multiples of 4"),
        (meta(1, 9, 1, 32, dtype=F32), 3, {"v": meta(1, 9, 1, 7, dtype=F32)}, "multiples of 2"),
        (meta(1, 9, 1, 132), 3, {}, "head dims up to 128"),
        (meta(1, 9, 1, 96, dtype=F32), 3, {"v": meta(1, 9, 1, 192, dtype=F32)}, "a D up to 64"),
        (meta(1, 9, 1, 32), 3, {"v": meta(1, 9, 1, 192), "mask": MASK}, "no rpb, key_mask"),
        (meta(1, 40, 40, 1, 32), 11, {"v": meta(1, 40, 40, 1, 192)}, "halo of this window"),
        (meta(1, 900, 1, 32, dtype=F32), 200, {}, "halo of this window"),
        (meta(1, 9000, 1, 32, dtype=F32), 2048, {}, "halo of this window"),
        (meta(1, 64, 64, 1, 64, dtype=F32), 13, {}, "halo of this window"),
        (meta(1, 64, 64, 1, 64), 13, {"gpu": SMALL_AMPERE}, "halo of this window"),
        (meta(2**14, 2**14, 1, 256, dtype=F32)[..., :32], 3, {}, "32 bits"),
    ],
)
def test_the_rest_stays_with_triton(q, size, options, reason):
    with pytest.raises(ValueError, match=reason):
        chosen("cuda", q, size, **options)
    assert chosen("auto", q, size, **options) == {"triton.halo"}


@pytest.mark.parametrize("of_keys", [False, True])
def test_the_longest_halo_is_found_near_the_borders(of_keys):
    rng = random.Random(0)
    for _ in range(150):
        size, dilation, tokens = rng.randint(1, 9), rng.randint(1, 3), rng.choice([1, 2, 4, 12])
        length = rng.randint(dilation, rng.choice([size * dilation, 150, 150]))
        window = Window(length, size, rng.randint(1, size), dilation, rng.random() < 0.3)
        reached = {}
        for query in range(length):
            for key in keys_of(query, *window):
                own, other = (key, query) if of_keys else (query, key)
                reached.setdefault((own % dilation, own // dilation // tokens), set()).add(other)
        assert longest_halo(window, tokens, of_keys) == max(map(len, reached.values())), window


@pytest.mark.parametrize(
    ("rank", "longest", "size", "dilation", "kernels"),
    [(1, 5000, 7, 1, 2), (2, 40, 7, 1, 4), (2, 300, 5, 4, 4), (2, 60, 13, 1, 3), (3, 30, 3, 1, 4)],
)
def test_fifty_grids_compile_at_most_four_variants(rank, longest, size, dilation, kernels):
    """Beside the forward, the kernels are a single pass, two passes, or both."""
    rng, variants = random.Random(0), {}
    for _ in range(50):
        grid = [rng.randint(size * dilation, longest) for _ in range(rank)]
        for launch in launches(meta(rng.randint(1, 20), *grid, 3, 32), size, dilation=dilation):
            variants.setdefault(launch.program.kernel, set()).add(launch.program)
            assert launch.shared_bytes <= H100.shared_bytes_per_block
    assert len(variants) == kernels
    assert sum(map(len, variants.values())) <= 12
    assert max(map(len, variants.values())) <= 4


@pytest.mark.parametrize(
    ("q", "size", "expected"),
    [
        (
            meta(1, 8, 90, 186, 32, 32),
            (5, 7, 7),
            [((7, 5, 7), (2, 4, 2))] * 2 + [((7, 7, 5), (2, 1, 8))],
        ),
        (
            meta(1, 32, 68, 120, 8, 64),
            (3, 5, 5),
            [((3, 5, 5), (2, 2, 4))] * 2 + [((5, 3, 5), (4, 2, 2))],
        ),
    ],
)
def test_a_volumes_passes_take_the_axes_and_tiles_that_measured_fastest(q, size, expected):
    assert [(x.settings["SIZE"], x.settings["TILE"]) for x in launches(q, size)] == expected


@pytest.mark.parametrize("gpu", [H100, rarely(SMALL_AMPERE)], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype", "has_options"),
    [(20, 72, torch.float16, True), (32, 260, torch.bfloat16, False), rarely(70, 6, F32, True)],
    ids=str,
)
def test_other_head_dims_compile(dim, value_dim, dtype, has_options, gpu):
    q, v, *extra = (
        meta(2, *n, 2, d, dtype=dtype) for n in ((30, 30), (3,)) for d in (dim, value_dim)
    )
    rest = (meta(2, 5, 5), meta(2, 30, 30, dtype=torch.bool), *extra) if has_options else [None] * 4
    forward, backward = problems_on(gpu, (q, q, v, *rest), 3)
    for launch in strip.forward(forward) + strip.backward(backward):
        assert resource_usage(launch.cubin())["REG"] * launch.threads <= 65536
        assert launch.shared_bytes <= gpu.shared_bytes_per_block


def design_of(q, size, gpu=H100, **options):
    _, first, *rest = launches(q, size, gpu, **options)
    if not rest:
        return "walking" if first.settings["ROW_BAND"] > 1 else "dense"
    if first.settings["SAVED_SCORES"]:
        return f"saved for {rest[0].source.stem}"
    return "whole box" if first.settings["WHOLE_BOX"] else "two passes"


@pytest.mark.parametrize(
    ("q", "size", "options", "expected"),
    [
        (meta(128, 56, 56, 2, 32), 7, {}, "walking"),
        (meta(128, 56, 56, 2, 32), 7, {"gpu": A100}, "two passes"),
        (meta(128, 56, 56, 2, 32), 7, {"dilation": 8}, "dense"),
        (meta(2, 320, 320, 6, 32), 11, {"dilation": 28}, "dense"),
        (meta(16, 8192, 8, 64), 33, {}, "dense"),
        (meta(32, 64, 64, 6, 64), 7, {}, "whole box"),
        (meta(8, 128, 128, 8, 64), 13, {}, "two passes"),
        (meta(4, 256, 256, 4, 128), 5, {}, "saved for key_gradient"),
        (meta(4, 256, 256, 4, 128, dtype=F32), 5, {}, "saved for apply_scores"),
        (meta(4, 256, 256, 4, 64), 5, {}, "whole box"),  # its scores are as large as Q
    ],
)
def test_the_backward_takes_the_design_that_measured_fastest(q, size, options, expected):
    assert design_of(q, size, **options) == expected


def test_a_wrapped_backward_has_no_single_pass_and_saves_scores_in_16_bits():
    assert design_of(meta(128, 56, 56, 2, 32), 7, wrap=True) == "two passes"
    assert design_of(meta(4, 256, 256, 4, 128), 5, wrap=True) == "saved for key_gradient"


def test_a_band_of_tiles_holds_every_pair_that_meets():
    rng = random.Random(0)
    for _ in range(200):
        size, dilation, side = rng.randint(1, 9), rng.randint(1, 3), rng.choice([2, 4, 16])
        length = rng.randint(dilation, rng.choice([size * dilation, 200, 200]))
        window = Window(length, size, rng.randint(1, size), dilation, rng.random() < 0.3)
        axis = axis_of(window, side)
        tile = [(i // dilation + axis.shift) // side for i in range(length)]
        apart = {tile[q] - tile[k] for q in range(length) for k in keys_of(q, *window)}
        assert (min(apart), max(apart), max(tile)) == (-axis.behind, axis.ahead, axis.tiles - 1)


def test_parts_cover_a_strip_and_none_is_empty():
    for steps in range(4, 300):
        whole = Split((), (), (), 0, 1, 1, steps, 1)
        even = (whole._replace(parts=n) for n in range(1, min(steps, 40) + 1))
        for split in (*even, *map(whole.tapered, range(1, steps // 2 + 1))):
            length, long_parts, more = split.lengths
            ends = [i * length + min(i, long_parts) * more for i in range(split.parts + 1)]
            assert ends == sorted(set(ends)), split
            assert ends[-2] < steps <= ends[-1], split


@pytest.mark.parametrize("gpu", [rarely(H100), SMALL_AMPERE], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(
    ("q", "size"),
    [
        (meta(2, 500, 2, 128, dtype=F32), 5),
        rarely(meta(2, 32, 9, 9, 9, 2, dtype=torch.float16).movedim(1, -1), 3),
        (meta(2, 50, 50, 2, 128, dtype=F32), 5),
        rarely(meta(2, 50, 50, 2, 128), 5),
        rarely(meta(99, 14, 14, 8, 32), 7),
    ],
)
def test_every_kind_of_variant_compiles(gpu, q, size):
    for launch in launches(q, size, gpu, biased=True):
        registers = resource_usage(launch.cubin())["REG"]
        assert registers * launch.threads <= 65536
        assert launch.shared_bytes <= gpu.shared_bytes_per_block


@pytest.mark.parametrize(
    ("shape", "size"),
    [((128, 56, 56, 2, 32), 7), rarely((128, 14, 14, 8, 32), 7), rarely((8, 128, 128, 8, 64), 13)],
    ids=str,
)
def test_common_layers_spill_nothing(shape, size):
    """A load from the stack waits behind the copies from device memory."""
    assert {resource_usage(x.cubin())["STACK"] for x in launches(meta(*shape), size)} == {0}


@pytest.mark.parametrize(("grid", "wrap"), [((56, 56), True), rarely((5, 56), False)])
def test_other_borders_spill_only_in_a_wrapped_key_pass(grid, wrap):
    for launch in launches(meta(128, *grid, 2, 32), 7, wrap=wrap):
        assert launch.settings["WRAP" if wrap else "CLIPPED"]
        most = 16 if wrap and launch.source.stem == "key_gradient" else 0
        assert resource_usage(launch.cubin())["STACK"] <= most


@pytest.mark.exhaustive
def test_a_bias_takes_no_rows_from_a_full_halo_buffer():
    """Only the query pass gives way, to its tables of the gradient."""
    plain, biased = (launches(meta(8, 128, 128, 8, 64), 13, biased=b) for b in (False, True))
    for without, launch in zip(plain[::2], biased[::2], strict=True):
        assert 0 < launch.shared_bytes - without.shared_bytes < 4096
    assert {resource_usage(launch.cubin())["STACK"] for launch in biased} == {0}
