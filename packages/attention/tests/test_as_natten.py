"""Code written for NATTEN runs after `install_as_natten`."""

import copy
import importlib
import importlib.metadata
import importlib.util
import pickle
import sys
from collections import UserList
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness import DEVICE, normal, run_python
from rafters import attention
from rafters.attention.compat import install_as_natten


def tokens():
    return normal(3, 1, 8, 9, 2, 8)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def packed(natten, x, q_ends, kv_ends):
    return natten.attention(x, x, x, cumulative_seqlen_Q=q_ends, cumulative_seqlen_KV=kv_ends)


def test_each_api_has_its_version_and_its_fifth_argument(natten_of):
    q, k, v = tokens()
    for api, option in (("0.17", "dilation"), ("0.21", "stride")):
        natten = natten_of(api)
        assert importlib.util.find_spec("natten.functional")
        assert importlib.metadata.version("natten") == natten.__version__
        assert natten.__version__.startswith(api)
        expected = attention.na2d(q, k, v, 3, **{option: 2})
        assert torch.equal(natten.functional.na2d(q, k, v, 3, 2), expected)
    assert natten_of().__version__.startswith("0.21")
    with pytest.raises(ModuleNotFoundError):  # so no benchmark takes it for the rival
        importlib.import_module("natten.libnatten")


@pytest.mark.parametrize("api", ["0.17", "0.21"])
def test_both_paths_of_k_diffusion(natten_of, api):
    natten, (q, k, v) = natten_of(api), tokens()
    assert natten.has_fused_na()
    fused = natten.functional.na2d(q, k, v, 7, scale=1.0)
    q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
    unfused = natten.functional.na2d_av(natten.functional.na2d_qk(q, k, 7).softmax(-1), v, 7)
    torch.testing.assert_close(unfused.movedim(1, -2), fused)


def test_tuning_is_accepted(natten_of):
    natten, (q, k, v) = natten_of("0.21"), tokens()
    (((q_tile, kv_tile), schedule),) = natten.get_configs_for_cutlass_hopper_fna(q, k, v)
    ((backward_tile, _),) = natten.get_bwd_configs_for_cutlass_fna(q, k, v)
    tuned = natten.na2d(
        q, k, v, 3, backend="hopper-fna", q_tile_shape=q_tile, kv_tile_shape=kv_tile, scale=0,
        backward_q_tile_shape=backward_tile, kernel_schedule=schedule, return_lse=True,
        attention_kwargs={"backend": "cutlass-fmha", "q_tile_size": 64},
    )  # fmt: skip
    assert all(map(torch.equal, tuned, attention.na2d(q, k, v, 3, return_lse=True)))


def test_switches_remember(natten_of):
    natten = natten_of("0.17")
    natten.use_autotuner(backward_pass=True)
    natten.context.use_fused_na(False)
    natten.set_memory_usage_preference("strict")
    assert natten.is_autotuner_enabled()
    assert not natten.is_autotuner_enabled_for_forward()
    assert not natten.is_fna_enabled()
    assert natten.is_memory_usage_strict()
    assert natten.disable_tiled_na() is natten.is_tiled_na_enabled() is False


@pytest.mark.parametrize(
    ("api", "call", "message"),
    [
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, rpb=x), "argument 'rpb'"),
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, attention_kwargs={"is_causal": 1}), "is_causal"),
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, backend="fast"), "backend='fast'"),
        ("0.21", lambda n, x: n.attention(x, x, x, max_seqlen_Q=3), "max_seqlen_Q"),
        ("0.21", lambda n, x: n.attention(x, x, x, seqlens_Q=ends(6)), "seqlens_KV must be"),
        ("0.21", lambda n, x: packed(n, x, ends(0, 7), ends(0, 6)), "_Q is .0, 7.; it must rise"),
        ("0.21", lambda n, x: packed(n, x, ends(0, 6), ends(1, 6)), "_KV is .1, 6.; it must rise"),
        ("0.21", lambda n, x: packed(n, x, ends(0, 2, 6), ends(0, 6)), "has 3 entries"),
        ("0.21", lambda n, x: packed(n, x.repeat(2, 1, 1, 1), ends(0), ends(0)), "batch of 1"),
        ("0.21", lambda n, x: n.functional.neighborhood_attention_generic(*[x[0]] * 3, 3), "query"),
        ("0.14", lambda n, x: n.NeighborhoodAttention2D(8, 2, (3, 5)), "differs by axis"),
        ("0.21", lambda n, x: n.NeighborhoodAttention1D(8, 2, 3, attn_drop=0.1), "attn_drop"),
        ("0.17", lambda n, x: n.functional.na1d(x, x, x, 3, xformers_kwargs={"p": 1}), "p is not"),
        ("0.17", lambda n, x: n.functional.na1d(x, x, x, 3, stride=2), "stride"),
        ("0.17", lambda n, x: n.set_memory_usage_preference("most"), "pref='most'"),
        ("0.17", lambda n, x: install_as_natten("0.13"), "api='0.13'"),
    ],
)
def test_what_would_change_the_result_raises(natten_of, api, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(natten_of(api), normal(1, 6, 2, 4))


def plain_attention(q, k, v, causal):
    logits = torch.einsum("bqhd,bkhd->bqhk", q, k.repeat_interleave(2, 2)) / 8**0.5
    if causal:
        logits = logits + logits.new_full((q.shape[1], k.shape[1]), -torch.inf).triu(1)[:, None]
    out = torch.einsum("bqhk,bkhd->bqhd", logits.softmax(-1), v.repeat_interleave(2, 2))
    return out, logits.logsumexp(-1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [9, 5, 12])
def test_dense_attention(natten_of, keys, causal):
    q, k, v = normal(2, 9, 4, 8), normal(2, keys, 2, 8), normal(2, keys, 2, 8)
    expected, lse = plain_attention(q, k, v, causal)
    dense = natten_of().attention
    torch.testing.assert_close(dense(q, k, v, causal), expected)
    with_lse = dense(q, k, v, causal, return_lse=True, q_tile_size=32, seqlens_Q=None)
    torch.testing.assert_close(with_lse, (expected, lse))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(natten_of, causal):
    """One has no queries, one no keys, and the last two tokens of each side belong to none."""
    of_q, of_kv = [4, 0, 3, 5, 2], [4, 2, 0, 3, 6]
    leaves = [normal(1, n, h, 8).requires_grad_() for n, h in ((16, 4), (17, 2), (17, 2))]
    q, k, v = (x[:, :-2].split(own, 1) for x, own in zip(leaves, (of_q, of_kv, of_kv), strict=True))
    each = [plain_attention(*own, causal) for own in zip(q, k, v, strict=True)]
    each.append(plain_attention(leaves[0][:, -2:], k[2], v[2], causal))
    expected = [torch.cat(parts, 1) for parts in zip(*each, strict=True)]
    grad, natten = normal(1, 16, 4, 8), natten_of()

    lengths = {"seqlens_Q": ends(*of_q), "seqlens_KV": ends(*of_kv)}
    cumulative = natten.utils.varlen.generate_varlen_parameters(*leaves, **lengths)
    assert cumulative[2:] == (5, 6)
    out, lse = natten.attention(*leaves, causal, **lengths, return_lse=True)
    torch.testing.assert_close([out, lse], expected)
    gradients = torch.autograd.grad(expected[0], leaves, grad)
    for found in (out, natten.attention(*leaves, causal, None, None, None, *cumulative)):
        torch.testing.assert_close(found, expected[0])
        torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), gradients)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_steps_of_0_14(natten_of, rank):
    functional = natten_of("0.14").functional
    q, k, v = normal(3, 1, 2, *[6, 7, 8][:rank], 4)
    size, dilation = [(3,), (3, 3), (5, 3, 3)][rank - 1], [(2,), (2, 2), (1, 2, 2)][rank - 1]
    rpb, extra = normal(2, *(2 * side - 1 for side in size)), normal(1, 2, 3, 4)
    window = {"kernel_size_d": 5, "kernel_size": 3, "dilation_d": 1, "dilation": 2}
    window = {name: x for name, x in window.items() if rank == 3 or not name.endswith("_d")}

    def step(name):
        return getattr(functional, name.format(rank))

    qk, av = (getattr(attention.compat, f"na{rank}d_{name}") for name in ("qk", "av"))
    attn = qk(q, k, size, dilation, rpb=rpb)
    assert step("natten{}dqkrpb")(query=q, key=k, rpb=rpb, **window).equal(attn)
    assert step("natten{}dqk")(query=q, key=k, **window).equal(qk(q, k, size, dilation))
    assert step("natten{}dav")(attn=attn, value=v, **window).equal(av(attn, v, size, dilation))
    attn, stem = qk(q, k, size, dilation, extra, rpb=rpb), "NeighborhoodAttention{}D"
    assert step(stem + "QKAutogradFunction").apply(q, k, rpb, extra, *window.values()).equal(attn)
    found = step(stem + "AVAutogradFunction").apply(attn, v, extra, *window.values())
    assert found.equal(av(attn, v, size, dilation, extra))


def test_the_other_ways_into_0_17(natten_of):
    natten, (q, k, v), rpb = natten_of("0.17"), tokens(), normal(2, 5, 5)
    expected = attention.na2d(q, k, v, 3, dilation=2, is_causal=(True, False))
    assert natten.flex.flex_na2d(q, k, v, 3, 2, (True, False)).equal(expected)
    q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
    functional, window = natten.functional, (3, 2, False)
    attn = functional.NeighborhoodAttention2DQKAutogradFunction.apply(q, k, rpb, None, *window)
    for names in (("q", "k"), ("query", "key")):
        named = dict(zip(names, (q, k), strict=True))
        assert functional.natten2dqkrpb(**named, rpb=rpb, kernel_size=3, dilation=2).equal(attn)
    out = functional.NeighborhoodAttention2DAVAutogradFunction.apply(attn, v, None, *window)
    assert out.equal(functional.na2d_av(attn, v, 3, 2))


def test_the_helpers_for_layers(natten_of):
    utils, x, extra = natten_of("0.17").utils, normal(1, 2, 6, 4), normal(1, 2, 3, 4)
    assert utils.check_all_args(2, [3, 5], None, None) == ((3, 5), (1, 1), (False, False))
    attn = utils.make_attn_tensor_from_input(x, utils.get_num_na_weights((5,)) + 3)
    assert utils.check_additional_keys(x, extra) == 3
    assert utils.check_additional_values(attn, extra, x, 5) == 3
    with pytest.raises(ValueError, match="attn_tensor has 8 weights"):
        utils.check_additional_values(attn, None, x, 5)
    assert (utils.get_device_cc() >= 80) == (DEVICE == "cuda")

    utils = natten_of("0.21").utils
    assert utils.checks.check_all_args(1, 3, 2, None, True) == ((3,), (2,), (1,), (True,))
    assert utils.device.get_device_cc(torch.device("cpu")) == 0
    with pytest.raises(ValueError, match="does not fit"):
        utils.checks.check_args_against_input(x, 3, 1, 1, False)


def test_a_window_from_any_sequence():
    q, k, v = tokens()
    expected = attention.na2d(q, k, v, (3, 5), dilation=(2, 1), is_causal=(True, False))
    for kind in (UserList, np.array):
        window = {"dilation": kind([2, 1]), "is_causal": kind([True, False])}
        assert attention.na2d(q, k, v, kind([3, 5]), **window).equal(expected)
        assert attention.NeighborhoodAttention2D(8, 2, kind([3, 5]), **window).kernel_size == (3, 5)


@pytest.mark.parametrize(
    ("api", "arguments", "options"),
    [
        ("0.17", (2, False, True), {"dilation": 2, "rel_pos_bias": True}),
        ("0.17", (None,), {}),
        ("0.14", (2,), {"dilation": 2, "rel_pos_bias": True}),
        ("0.14", (None, False), {}),
        ("0.21", (2, 1, True), {"stride": 2, "is_causal": True}),
    ],
)
def test_modules_share_checkpoints_with_ours(natten_of, api, arguments, options):
    theirs = natten_of(api).NeighborhoodAttention2D(16, 2, 3, *arguments).to(DEVICE)
    ours, x = attention.NeighborhoodAttention2D(16, 2, 3, **options).to(DEVICE), normal(1, 6, 7, 16)
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(theirs))(x), ours(x))


def test_attention_dropout_acts_in_training_only(natten_of):
    layer = natten_of("0.17").NeighborhoodAttention2D(16, 2, 3, attn_drop=1e-9, bias=True)
    layer, x = layer.to(DEVICE), normal(1, 6, 7, 16)
    torch.testing.assert_close(layer(x), expected := layer.eval()(x))
    layer.attn_drop.p = 1.0
    assert torch.equal(layer(x), expected)
    assert torch.equal(layer.train()(x), layer.proj.bias.expand_as(x))


def test_a_late_call_warns(natten_of, monkeypatch):
    looked = SimpleNamespace(_natten_available=False)
    monkeypatch.setitem(sys.modules, "transformers.utils.import_utils", looked)
    with pytest.warns(UserWarning, match="before importing transformers"):
        natten_of()


def dinat_differences():
    """The largest of the output and of the gradients, from float64 on the CPU."""
    install_as_natten("0.17")
    from transformers import DinatConfig, DinatModel

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    config = DinatConfig(
        depths=[2, 2], num_heads=[2, 4], dilations=[[1, 2], [1, 2]], drop_path_rate=0.0
    )
    model, images, weights = DinatModel(config), torch.randn(2, 3, 72, 64), torch.randn(9, 8, 128)
    for name, parameter in model.named_parameters():
        if name.endswith(("rpb", "query.weight", "key.weight")):  # so that attention is not flat
            torch.nn.init.normal_(parameter, std=0.2)

    def results(device, dtype):
        own = copy.deepcopy(model).to(device, dtype)
        out = own(images.to(device, dtype)).last_hidden_state
        (out * weights.to(out)).sum().backward()
        # A key's bias shifts all of a query's logits alike, so its gradient is only rounding.
        grads = [p.grad for name, p in own.named_parameters() if not name.endswith("key.bias")]
        return [x.detach().cpu().double() for x in (out, *grads)]

    exact = results("cpu", torch.float64)
    for device in {"cpu", DEVICE}:
        pairs = zip(results(device, torch.float32), exact, strict=True)
        yield max(((x - y).abs().max() / y.abs().max()).item() for x, y in pairs)


def test_the_dinat_of_transformers():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers 4.53.3")
    if (version := importlib.metadata.version("transformers")) != "4.53.3":
        pytest.skip(f"needs transformers 4.53.3, not {version}")
    differences = [float(word) for word in run_python(__file__).split()]
    assert len(differences) == len({"cpu", DEVICE})
    assert max(differences) < 1e-4


if __name__ == "__main__":
    print(*dinat_differences())
