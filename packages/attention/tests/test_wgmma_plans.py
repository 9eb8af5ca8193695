"""What the large-window kernels serve, and how they tile and compile. None of this needs a GPU."""

import itertools
import random
import re
from math import prod

import pytest
import torch

from attention_checks import chosen_on, keys_of, meta, problems_on
from harness import A100, H100, rarely
from rafters.attention import na1d
from rafters.attention.cuda.sm90.backward.launch import backward
from rafters.attention.cuda.sm90.forward.launch import forward
from rafters.attention.cuda.sm90.tiling import TILE_M, WIDTHS, best_tiling, padded_dim
from rafters.attention.window import Window
from rafters.bench.kernels import calls_of, disassembly, resource_usage
from rafters.core.tuning import tuning

TUNED = tuning(H100, "sm90_attention")


def inputs(q, extra=0, rpb=None):
    keys = meta(q.shape[0], extra, *q.shape[-2:], dtype=q.dtype) if extra else None
    return q, q, q, rpb, None, keys, keys


def launch_of(q, size, extra=0):
    return forward(problems_on(H100, inputs(q, extra), size)[0])[0]


def backward_of(q, size, extra=0):
    return backward(problems_on(H100, inputs(q, extra), size)[1])


@pytest.mark.parametrize(
    ("q", "size", "extra", "expected"),
    [
        (meta(1, 256, 256, 24, 128), 80, 0, "cuda.wgmma"),
        (meta(1, 30, 48, 80, 24, 128), (18, 24, 24), 256, "cuda.wgmma"),
        (meta(1, 4, 32, 128, 128, 64).movedim(1, -2), 11, 0, "cuda.wgmma"),
        (meta(1, 256, 448, 16, 48), 31, 0, "cuda.wgmma"),
        (meta(18, 16, 8, 16, 12, 72), 5, 0, "cuda.wgmma"),
        (meta(5, 55, 63, 2, 128), 11, 0, "cuda.wgmma"),
        (meta(1, 1024, 2, 128), 512, 0, "triton.halo"),
    ],
)
def test_auto_takes_what_measured_faster(q, size, extra, expected):
    assert chosen_on(H100, "auto", inputs(q, extra), size) == (expected, expected)
    assert chosen_on(H100, "cuda", inputs(q, extra), size) == ("cuda.wgmma",) * 2


@pytest.mark.parametrize(
    ("gpu", "tensors", "reason"),
    [
        (H100, inputs(meta(1, 9000, 8, 64, dtype=torch.float32)), "float16 or bfloat16"),
        (H100, inputs(meta(1, 9000, 8, 160)), "head dims up to 128"),
        (H100, inputs(meta(1, 9000, 8, 68)[..., :64]), "aligned to 16 bytes"),
        (
            H100,
            inputs(meta(2**36).as_strided((5, 9000, 2, 128), (2**33 + 8, 256, 128, 1))),
            "32 bits",
        ),
        (A100, inputs(meta(1, 9000, 8, 64)), "needs wgmma, which rafters does not use on sm_80"),
    ],
)
def test_the_rest_stays_with_triton(gpu, tensors, reason):
    with pytest.raises(ValueError, match=reason):
        chosen_on(gpu, "cuda", tensors, 500)
    assert chosen_on(gpu, "auto", tensors, 500) == ("triton.halo",) * 2


def test_a_key_mask_must_span_under_2_to_the_31_bytes_in_an_image():
    q, mask = meta(1, 9000, 8, 64), meta(9000, 2**18, dtype=torch.bool)[None, :, 0]
    with pytest.raises(ValueError, match="32 bits"):
        calls_of(lambda: na1d(q, q, q, 500, key_mask=mask, backend="cuda.wgmma"), H100)


def test_it_needs_no_triton(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert chosen_on(H100, "auto", inputs(meta(1, 9000, 8, 64)), 500) == ("cuda.wgmma",) * 2


def counted_steps(window, queries, keys):
    """For each tile of queries on one axis, from the definition."""
    for first in range(0, window.length, queries):
        tile = range(first, min(first + queries, window.length))
        yield -(-len({key for query in tile for key in keys_of(query, *window)}) // keys)


def test_tiles_fit_and_their_steps_are_counted_right():
    rng = random.Random(0)
    for rank, widths in itertools.product([1, 2, 3] * 8, WIDTHS["forward"].values()):
        sizes = [rng.randint(1, 20) for _ in range(rank)]
        windows = tuple(
            Window(rng.randint(k, 32), k, rng.choice([1, rng.randint(1, k)]), 1, rng.random() < 0.3)
            for k in sizes
        )
        tiling = best_tiling(windows, widths, TUNED.per_step, TUNED.per_tile)
        assert prod(tiling.own) <= TILE_M
        assert prod(tiling.halo) <= tiling.width
        axes = map(list, map(counted_steps, windows, tiling.own, tiling.halo))
        assert tiling.steps == pytest.approx(prod(sum(axis) / len(axis) for axis in axes))


@pytest.mark.parametrize("owns_keys", [False, True])
def test_skipped_steps_are_counted_right(owns_keys):
    """Each consumer has half of an own tile, and halo tiles are aligned to the halo's end."""
    rng = random.Random(0)
    for _ in range(20):
        size = rng.randint(2, 600)
        window = Window(1024, size, rng.choice([1, rng.randint(1, size)]), 1, rng.random() < 0.3)
        sees = torch.zeros(1024, 1024, dtype=torch.bool)
        for query in range(1024):
            sees[query, keys_of(query, *window)] = True
        tiling = best_tiling((window,), (64,), 6.0, 128.0, owns_keys, skip_saving=0.5)
        (own,), (side,), steps = tiling.own, tiling.halo, []
        for rows in (sees.T if owns_keys else sees).split(own):
            halves = [half.any(0).nonzero() for half in rows.chunk(2)]
            steps += [len(((max(map(max, halves)) - met) // side).unique()) for met in halves]
        assert (own, tiling.steps) == (TILE_M, pytest.approx(sum(steps) / len(steps)))


@pytest.mark.parametrize(
    ("grid", "sizes", "strides", "most"),
    [
        ((256, 256), (80, 80), (1, 1), 1.25),
        ((256, 256), (80, 80), (16, 16), 1.0),
        ((30, 48, 80), (18, 24, 24), (1, 1, 1), 1.55),
        ((30, 48, 80), (18, 24, 24), (16, 8, 8), 1.0),
        ((32_768,), (2048,), (1,), 1.07),
    ],
    ids=str,
)
def test_little_more_than_the_needed_work(grid, sizes, strides, most):
    windows = tuple(Window(*axis, 1, False) for axis in zip(grid, sizes, strides, strict=True))
    tiling = best_tiling(windows, WIDTHS["forward"][128], TUNED.per_step, TUNED.per_tile)
    work_tiles = prod(-(-length // side) for length, side in zip(grid, tiling.own, strict=True))
    assert 1 <= work_tiles * TILE_M * tiling.steps * tiling.width / prod(grid) / prod(sizes) <= most


@pytest.mark.parametrize(("rank", "longest", "size"), [(1, 9000, 300), (2, 200, 24), (3, 40, 9)])
def test_fifty_grids_compile_at_most_three_variants(rank, longest, size):
    rng, programs, backward_programs = random.Random(0), set(), set()
    for _ in range(50):
        grid = [rng.randint(size, longest) for _ in range(rank)]
        q = meta(rng.randint(1, 20), *grid, 3, 64)
        programs.add(launch_of(q, size, rng.randint(1, 300)).program)
        backward_programs |= {x.program for x in backward_of(q, size, rng.randint(1, 300))}
    assert len(programs) <= 3
    assert len(backward_programs) <= 6  # two passes at two widths, and two for additional keys


@pytest.mark.parametrize(
    ("q", "size", "extra"),
    [
        (meta(1, 256, 256, 24, 128), 80, 0),
        rarely(meta(1, 32, 128, 128, 4, 64), 11, 0),
        rarely(meta(1, 900, 4, 64, dtype=torch.float16), 60, 77),
    ],
)
def test_it_compiles_without_spills_or_waits_between_products(q, size, extra):
    launch = launch_of(q, size, extra)
    assert launch.shared_bytes <= H100.shared_bytes_per_block
    assert resource_usage(launch.cubin())["STACK"] == 0
    assert disassembly(launch.cubin()).count("WARPGROUP.DEPBAR") == 4


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(72, 48), rarely(20, 36), rarely(96, 96), rarely(112, 64), rarely(64, 96)],
)
def test_every_option_compiles_soundly(dim, value_dim):
    q, v, *extra = (meta(2, *n, 4, d) for n in ((64, 64), (3,)) for d in (dim, value_dim))
    tensors = (q, q, v, meta(4, 61, 61), meta(2, 64, 64, dtype=torch.bool), *extra)
    problems = problems_on(H100, tensors, 31)
    launches = [x for x in (*forward(problems[0]), *backward(problems[1])) if x.maps]
    assert len(launches) == 4
    for launch in launches:
        assert launch.shared_bytes <= H100.shared_bytes_per_block
        assert not re.search("LDL|STL", disassembly(launch.cubin()).split("USETMAXREG")[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", range(16, 129, 16))
@pytest.mark.parametrize("value_dim", [64, 96, 112])
def test_own_tokens_never_share_their_registers_with_weights(dim, value_dim, monkeypatch):
    q, v = (meta(2, 4000, 4, d) for d in (dim, value_dim))
    problems = problems_on(H100, (q, q, v, None, None, None, None), 500)
    for kind, launches, problem in zip(
        ("forward", "dq"), (forward, backward), problems, strict=True
    ):
        for width in WIDTHS[kind][padded_dim(problem)]:
            monkeypatch.setitem(WIDTHS[kind], padded_dim(problem), (width,))
            code = disassembly(launches(problem)[0].cubin())
            assert not register_operands(code, "") & register_operands(code, ".tnspB")


def register_operands(code, suffix):
    """The first register of each A operand. B is transposed in the sums over tokens."""
    return set(re.findall(rf"HGMMA\S+ R\d+, R(\d+)\S*, gdesc\[\w+\]{suffix},", code))


@pytest.mark.parametrize(
    ("q", "size", "extra"),
    [
        (meta(1, 256, 256, 24, 128), 80, 77),
        rarely(meta(1, 30, 48, 80, 24, 128), (18, 24, 24), 0),
        rarely(meta(1, 32, 128, 128, 4, 64), 11, 0),
        rarely(meta(1, 256, 448, 16, 64, dtype=torch.float16), 31, 77),
        rarely(meta(1, 9000, 4, 128, dtype=torch.float16), 600, 0),
    ],
)
def test_the_backwards_consumers_compile_soundly(q, size, extra):
    """In 3-D the producer spills a few words for each work tile, which costs nothing."""
    for launch in backward_of(q, size, extra)[:3]:
        assert launch.shared_bytes <= H100.shared_bytes_per_block
        code = disassembly(launch.cubin()).split("USETMAXREG")[1]
        assert not re.search("LDL|STL", code)
        assert code.count("WARPGROUP.DEPBAR") == 6 - launch.settings["OWNS_KEYS"]
        if launch.settings["OWN_IN_REGISTERS"]:  # see `_resources`
            own, weights = register_operands(code, ""), register_operands(code, ".tnspB")
            assert min(len(own), len(weights)) >= 4
            assert not own & weights


@pytest.mark.parametrize(("grid", "wrap"), [((180, 360), True), rarely((12, 360), False)])
def test_other_borders_leave_the_consumers_without_spills(grid, wrap):
    problems = problems_on(H100, inputs(meta(1, *grid, 8, 128)), 24, wrap=wrap)
    for launch in (*forward(problems[0]), *backward(problems[1])):
        assert launch.settings["WRAP" if wrap else "CLIPPED"]
        assert not re.search("LDL|STL", disassembly(launch.cubin()).split("USETMAXREG")[1])
