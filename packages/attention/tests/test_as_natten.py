"""Code written for NATTEN runs after `install_as_natten`."""

import copy
import importlib
import importlib.metadata
import importlib.util
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

from harness import DEVICE, normal, run_python
from rafters import attention
from rafters.attention.compat import install_as_natten, switches


@pytest.fixture
def natten_of(monkeypatch):
    """Installs an API, and imports it. The test's end undoes both."""

    def ours():
        return {name: m for name, m in sys.modules.items() if name.partition(".")[0] == "natten"}

    def install(*api):
        install_as_natten(*api)
        return importlib.import_module("natten")

    before = ours()
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(switches, "_settings", {**switches._settings})
    yield install
    for name in ours():
        del sys.modules[name]
    sys.modules.update(before)


def tokens():
    return normal(3, 1, 8, 9, 2, 8)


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
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, rpb=x), "rpb is not supported in na1d"),
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, attention_kwargs={"is_causal": 1}), "is_causal"),
        ("0.21", lambda n, x: n.na1d(x, x, x, 3, backend="fast"), "backend='fast'"),
        ("0.21", lambda n, x: n.attention(x, x, x, max_seqlen_Q=3), "max_seqlen_Q"),
        ("0.21", lambda n, x: n.attention(x[:, :3], x, x, True), "is_causal needs"),
        ("0.21", lambda n, x: n.NeighborhoodAttention1D(8, 2, 3, attn_drop=0.1), "attn_drop"),
        ("0.17", lambda n, x: n.functional.na1d(x, x, x, 3, xformers_kwargs={"p": 1}), "p is not"),
        ("0.17", lambda n, x: n.functional.na1d(x, x, x, 3, stride=2), "stride"),
        ("0.17", lambda n, x: n.set_memory_usage_preference("most"), "pref='most'"),
        ("0.17", lambda n, x: install_as_natten("0.14"), "api='0.14'"),
    ],
)
def test_what_would_change_the_result_raises(natten_of, api, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(natten_of(api), normal(1, 6, 2, 4))


@pytest.mark.parametrize(("keys", "causal"), [(9, False), (9, True), (5, False)])
def test_dense_attention(natten_of, keys, causal):
    q, k, v = normal(2, 9, 4, 8), normal(2, keys, 2, 8), normal(2, keys, 2, 8)
    logits = torch.einsum("bqhd,bkhd->bqhk", q, k.repeat_interleave(2, 2)) / 8**0.5
    if causal:
        logits = logits + torch.full((9, 9), -torch.inf, device=DEVICE).triu(1)[:, None]
    expected = torch.einsum("bqhk,bkhd->bqhd", logits.softmax(-1), v.repeat_interleave(2, 2))
    dense = natten_of().attention
    torch.testing.assert_close(dense(q, k, v, causal), expected)
    with_lse = dense(q, k, v, causal, return_lse=True, q_tile_size=32, seqlens_Q=None)
    torch.testing.assert_close(with_lse, (expected, logits.logsumexp(-1)))


@pytest.mark.parametrize(
    ("api", "arguments", "options"),
    [
        ("0.17", (2, False, True), {"dilation": 2, "rel_pos_bias": True}),
        ("0.17", (None,), {}),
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
