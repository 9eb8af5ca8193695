"""The calls that public projects make, in words of our own, held to the dense definition."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attention_checks import oracle
from harness import DEVICE, normal


def through(layer, x, rpb, size, dilation=1):
    """What a module with these weights computes."""
    q, k, v = layer.qkv(x).unflatten(-1, (3, layer.num_heads, -1)).unbind(-3)
    return layer.proj(oracle(q, k, v, size, dilation=dilation, rpb=rpb)[0].flatten(-2))


def fvcore():
    return pytest.importorskip("fvcore.nn")


def test_oneformer_gets_its_bias_and_pads_a_small_grid(natten_of):
    from_0_14 = natten_of("0.14").NeighborhoodAttention2D
    options = {"qkv_bias": True, "qk_scale": None, "attn_drop": 0.0, "proj_drop": 0.0}
    layer = from_0_14(16, kernel_size=3, dilation=4, num_heads=2, **options).to(DEVICE)
    checkpoint = {name: normal(*x.shape) / 4 for name, x in layer.state_dict().items()}
    checkpoint["rpb"] = normal(2, 5, 5)
    assert layer.load_state_dict(checkpoint, strict=False) == ([], [])
    assert (layer.kernel_size, layer.dilation, layer.window_size) == (3, 4, 12)

    x = normal(2, 13, 9, 16)
    padded = torch.cat([x, x.new_zeros(2, 13, 3, 16)], 2)
    assert_close(layer(x), through(layer, padded, checkpoint["rpb"], 3, 4)[:, :, :9])


def test_a_volume_of_0_15_has_a_depth_of_its_own(natten_of):
    layer = natten_of("0.15").NeighborhoodAttention3D(8, 2, 3, 5, 2, 1).to(DEVICE)
    x = normal(1, 4, 7, 5, 8)
    padded = nn.functional.pad(x, (0, 0, 0, 1, 0, 0, 0, 1))
    assert_close(layer(x), through(layer, padded, layer.rpb, (5, 3, 3), (1, 2, 2))[:, :4, :, :5])


def test_a_bias_that_would_be_dropped_is_reported(natten_of):
    checkpoint = natten_of("0.14").NeighborhoodAttention2D(64, 2, 7).state_dict()
    with pytest.warns(UserWarning, match=r"the checkpoint has rpb.*api='0\.14'"):
        natten_of("0.17").NeighborhoodAttention2D(64, 2, 7).load_state_dict(checkpoint, False)


@pytest.mark.parametrize("api", ["0.14", "0.17"])
def test_nats_training_script(natten_of, api):
    """Its model tells the releases apart by `context`, and the script counts FLOPs first."""
    natten, counter = natten_of(api), fvcore().FlopCountAnalysis
    from natten.flops import add_natten_handle, get_flops

    bias = {"rel_pos_bias": True} if hasattr(natten, "context") else {"bias": True}
    layer = natten.NeighborhoodAttention2D(16, kernel_size=3, dilation=None, num_heads=2, **bias)
    layer, x = layer.to(DEVICE), normal(1, 6, 7, 16)
    multiply_adds = 42 * (4 * 16 * 16 + 2 * 9 * 16)  # the two projections, and the two products
    assert add_natten_handle(counter(layer, x)).total() == multiply_adds
    assert get_flops(layer, x, disable_warnings=True) == multiply_adds

    ours, expected = layer(x), through(layer, x, layer.rpb, 3)
    assert_close(*(torch.autograd.grad(y.square().sum(), layer.rpb) for y in (ours, expected)))


def test_segman(natten_of):
    """It lists its FLOP handles under the names of NATTEN's nodes."""
    natten_of("0.17")
    from natten import NeighborhoodAttention2D, use_fused_na, use_gemm_na  # noqa: F401
    from natten.flops import add_natten_handle, av_2d_flop, qk_2d_rpb_flop  # noqa: F401
    from natten.functional import na2d, na2d_av, na2d_qk, natten2dav, natten2dqkrpb  # noqa: F401

    rpb, window = normal(2, 9, 9), {"kernel_size": (5, 5), "dilation": (1, 1)}

    class Mixer(nn.Module):
        def forward(self, q, k, v):
            return na2d_av(na2d_qk(q, k, **window, rpb=rpb).softmax(-1), v, **window)

    tensors = normal(3, 1, 2, 6, 7, 24).unbind()
    q, k, v = (x.movedim(1, -2) for x in tensors)
    assert_close(Mixer()(*tensors).movedim(1, -2), oracle(q, k, v, 5, scale=1, rpb=rpb)[0])
    assert_close(na2d(q, k, v, **window, scale=0.3), oracle(q, k, v, 5, scale=0.3)[0])

    node = "prim::PythonOp.NeighborhoodAttention2D{}AutogradFunction"
    handles = {node.format("QK"): qk_2d_rpb_flop, node.format("AV"): av_2d_flop}
    counts, _ = fvcore().flop_count(Mixer(), tensors, supported_ops=handles)
    assert sum(counts.values()) * 1e9 == pytest.approx(2 * q.numel() * 25)
    from natten.flops import fna_flop_count

    assert fna_flop_count(*[q.shape] * 3, (5, 5), 1, False, True) == 4 * q.numel() * 25


def test_weathermesh_3(natten_of):
    natten = natten_of("0.17")
    from natten.functional import FusedNeighborhoodAttention3D
    from natten.types import CausalArg3DTypeOrDed, Dimension3DTypeOrDed
    from natten.utils import check_all_args

    natten.use_fused_na(True)
    natten.use_kv_parallelism_in_fused_na(True)
    natten.set_memory_usage_preference("unrestricted")
    assert (Dimension3DTypeOrDed, CausalArg3DTypeOrDed | None) == (
        int | tuple[int, int, int],
        bool | tuple[bool, bool, bool] | None,
    )
    qkv = normal(1, 4, 6, 7, 3, 2, 8).requires_grad_()
    window = check_all_args(3, (3, 5, 5), 1, False)
    tiles = ((8, 2, 4), (8, 2, 4)), ((8, 4, 2), (8, 2, 4), (1, 45, 30), False)
    out = FusedNeighborhoodAttention3D.apply(*qkv.unbind(4), None, *window, 0.25, *tiles)
    expected = oracle(*qkv.unbind(4), (3, 5, 5), scale=0.25)[0]
    assert_close(out.reshape(1, 4, 6, 7, 16), expected.flatten(-2))
    assert_close(*(torch.autograd.grad(y.square().sum(), qkv) for y in (out, expected)))


def test_cosmos(natten_of):
    """Cosmos-Predict2's windows, and the packed sequences of its framework."""
    natten_of("0.21")
    from natten.context import set_memory_usage_preference, use_kv_parallelism_in_fused_na
    from natten.functional import attention, neighborhood_attention_generic

    use_kv_parallelism_in_fused_na(True)
    set_memory_usage_preference("unrestricted")
    q, k, v = normal(3, 1, 4 * 6 * 8, 2, 8)
    video = {n: x.view(1, 4, 6, 8, 2, 8) for n, x in (("query", q), ("key", k), ("value", v))}
    window = {"kernel_size": (4, 4, 6), "stride": (1, 2, 4), "dilation": (1, 1, 1)}
    tiles = dict.fromkeys(("q", "kv", "backward_q", "backward_kv"), (4, 4, 8))
    out = neighborhood_attention_generic(
        **video, **window, is_causal=(False,) * 3, backend="hopper-fna",
        **{f"{name}_tile_shape": shape for name, shape in tiles.items()},
    )  # fmt: skip
    assert_close(out.view(q.shape), oracle(**video, **window)[0].flatten(1, 3))

    ends = torch.tensor([0, 50, 192], dtype=torch.int32, device=DEVICE)
    found = attention(
        query=q, key=k, value=v, is_causal=True, scale=0.2, return_lse=True, backend="cutlass-fmha",
        cumulative_seqlen_Q=ends, cumulative_seqlen_KV=ends, max_seqlen_Q=142, max_seqlen_KV=142,
        backward_use_pt_reduction=True,
    )  # fmt: skip
    sequences = zip(*(x.split([50, 142], 1) for x in (q, k, v)), strict=True)
    each = [oracle(*own, own[0].shape[1], is_causal=True, scale=0.2) for own in sequences]
    assert_close(found, [torch.cat(parts, 1) for parts in zip(*each, strict=True)])
