"""The attention suite's checks and baselines."""

from dataclasses import replace
from math import prod

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attention_checks import oracle
from rafters.bench import runner, suites, tables, timer
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from rafters.bench.plots import save_plots
from rafters.bench.suites.attention import chain, cudnn, flex
from rafters.bench.suites.attention.calls import AttentionCall


def small(name, device="cpu", implementations=("rafters",), **changes):
    """A series, with one small workload."""
    series = next(series for series in suites.SUITES["attention"] if series.name == name)
    first = series.workloads[0]
    parameters = {**first.parameters, "shape": [2, 20, 17, 3, 32], "window": [5, 5]}
    parameters |= {"stride": [1, 1], "dilation": [1, 1], **changes}
    workloads = (replace(first, parameters=parameters),)
    return replace(series, workloads=workloads, device=device, implementations=implementations)


@pytest.mark.parametrize("spoilt", range(4))
def test_every_gradient_is_checked(monkeypatch, spoilt):
    series = small("bias_backward")
    job = job_of(series, series.workloads[0])
    judge, right = Judge(job), job.call("rafters")
    assert judge.examine("rafters")[0].status == "ok"

    def wrong(*inputs):
        results = right(*inputs)
        (results[spoilt][-1] if spoilt == 3 else results[spoilt][..., -1, :]).zero_()
        return results

    monkeypatch.setattr(job, "call", lambda _: wrong)
    assert judge.examine("rafters")[0].status == "wrong"


@pytest.mark.parametrize("name", ["unfused", "unfused_backward"])
def test_the_chain_is_checked_against_the_fused_call(name, monkeypatch):
    series = small(name, dilation=[2, 1])
    judge = Judge(job_of(series, series.workloads[0]))
    assert judge.examine("rafters")[0].status == "ok"
    monkeypatch.setattr(chain, "softmax", lambda x, **_: x.softmax(-2))
    assert judge.examine("rafters")[0].status == "wrong"


@pytest.mark.parametrize("name", ["wrapped", "wrapped_backward"])
def test_padding_and_cropping_is_right_and_no_rival(name):
    run = runner.measure([small(name, "cpu", ("rafters", "pad and crop"), dilation=[2, 1])], 1)
    assert [m.status for m in run.series[0].cases[0].measurements] == ["ok", "ok"]
    assert not run.speedups()


def test_a_backward_is_timed_without_its_forward():
    calls = []
    backward = AttentionCall(lambda x: calls.append(x) or 3 * x, is_backward=True)
    inputs = (torch.ones(2), torch.zeros(2))
    assert [backward(*inputs)[0].tolist() for _ in range(3)] == [[3, 3]] * 3
    assert len(calls) == 1


def test_a_series_without_a_ceiling_shows_its_rate(tmp_path):
    run = runner.measure([small("large")], samples=1)
    assert tables.overview(run.series[0]).header[-1] == "TFLOP/s"
    assert "TFLOP/s" in save_plots(run, tmp_path)[0].read_text()


def test_the_dense_ceiling_is_a_rate_and_no_rival(monkeypatch):
    monkeypatch.setattr(cudnn, "dense_backward", lambda _: torch.add)
    monkeypatch.setattr(timer.WallTimer, "sample", lambda _: 0.01)
    monkeypatch.setattr(timer.WallTimer, "__init__", lambda *_: None)
    series = small("large_backward", implementations=("rafters", "cudnn dense"))
    series = replace(series, workloads=(replace(series.workloads[0], flops=11 * 10**11),))
    table = tables.overview(runner.measure([series], samples=1).series[0])
    assert table.header[3:] == ["TFLOP/s", "cuDNN's", "Of dense rate"]
    assert table.rows[0][3:] == ["110", "550", "20%"]


@pytest.mark.gpu
def test_the_dense_ceiling_is_timed():
    series = small("large_backward", "cuda", ("cudnn dense",), shape=[1, 20, 17, 1, 128])
    assert 1e13 < runner.measure_case(series, series.workloads[0], 3).ceiling.rate < 5e15


@pytest.mark.parametrize(
    "axes",
    [
        [(900, 400, 1, 1)],
        [(30, 5, 1, 2), (41, 7, 3, 3)],
        [(7, 3, 2, 1), (9, 4, 1, 1), (20, 6, 6, 1)],
    ],
    ids=str,
)
def test_flexs_block_mask(axes):
    grid, size, stride, dilation = zip(*axes, strict=True)
    tokens = prod(grid)
    zeros, one_hot = torch.zeros(1, *grid, 1, 1), torch.eye(tokens).view(1, *grid, 1, tokens)
    seen = oracle(zeros, zeros, one_hot, size, stride=stride, dilation=dilation)[0] > 0
    mask, at = flex.block_mask(axes, torch.device("cpu")), torch.arange(tokens)
    assert torch.equal(mask.mask_mod(0, 0, at[:, None], at), seen.view(tokens, tokens))
    theirs = create_block_mask(mask.mask_mod, None, None, tokens, tokens, device="cpu")
    assert torch.equal(mask.to_dense(), theirs.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, theirs.full_kv_num_blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["natten", "flex"])
@pytest.mark.parametrize("name", ["images", "images_backward"])
def test_a_baseline_is_right_and_is_timed(name, baseline):
    series = small(name, "cuda", (baseline,))
    (measurement,) = runner.measure_case(series, series.workloads[0], 3).measurements
    if measurement.status == "missing":
        pytest.skip(measurement.detail)
    assert (measurement.status, len(measurement.samples)) == ("ok", 3), measurement.detail
    assert ("-fna" in measurement.detail) == (baseline == "natten")


def test_a_volumes_bias_is_told_from_additional_keys():
    """Both have four axes."""
    changes = {"shape": [3, 4, 4, 4, 3, 8], "window": [3] * 3, "bias": True, "additional_keys": 2}
    series = small("layers_backward", **changes, stride=[1] * 3, dilation=[1] * 3)
    assert Judge(job_of(series, *series.workloads)).examine("rafters")[0].status == "ok"
