"""What `rafters info` prints."""

import functools

import torch

from rafters.attention.registration import FORWARD as ATTENTION
from rafters.attention.unfused.registration import QK
from rafters.bench import environment, smoke
from rafters.bench.baselines import BASELINES, why_missing, why_unready
from rafters.bench.tables import Table
from rafters.core import cache_dir
from rafters.core.backend import family_of
from rafters.core.device import GPUS
from rafters.linalg.hadamard.ops import TRANSFORM as HADAMARD
from rafters.linalg.matmul.ops import MATMUL
from rafters.selection.ops import TOPK
from rafters.selection.routing.ops import ROUTE
from rafters.selection.sampling.ops import SAMPLE
from rafters.selection.sampling.settings import PER_ROW
from rafters.softmax.loss.registration import FORWARD as LOSS
from rafters.softmax.ops import SOFTMAX


@functools.cache
def kernel_faults() -> dict[str, str | None]:
    return smoke.faults(environment.gpu())


def tables() -> list[Table]:
    probe = torch.empty(2, 8, device=environment.default_device())
    facts = {"device": environment.device_name()}
    if gpu := environment.gpu():
        facts["device"] += f" ({gpu.arch}, {gpu.sm_count} SMs)"
    facts |= {**environment.versions(), "kernel cache": str(cache_dir())}
    faults = kernel_faults()
    for family, fault in faults.items():
        facts[f"a {family} kernel"] = fault or ("compiles and runs" if gpu else "compiles")

    tokens = (probe[None, :, None],) * 3 + (None,) * 4
    refusals = {
        "softmax": SOFTMAX.refusals((probe,), (-1, 1.0, probe.dtype)),
        "cross_entropy, token_logprobs, linear_*": LOSS["cross_entropy"].refusals(
            (probe, probe[:, 0].long(), None), (-100,)
        ),
        "na1d, na2d, na3d": ATTENTION[1].refusals(tokens, (1, 1, 1, False, None, False)),
        "na*d_qk, na*d_av": QK[1].refusals((*tokens[:2], None, None), (1, 1, False)),
        "topk, topk_indices": TOPK.refusals((probe,), (2, -1, True, True)),
        "sample, sampling_probs": SAMPLE.refusals((probe, *[None] * len(PER_ROW)), ()),
        "route": ROUTE.refusals((probe, None), (2,)),
        "hadamard_*": HADAMARD.refusals((probe.new_empty(1, 4096),), (1.0,)),
        "matmul": MATMUL.refusals((probe.new_empty(256, 256),) * 2, ("fp32",)),
    }
    backends = [
        [operator, name, reason or ("broken" if faults.get(family_of(name)) else "usable")]
        for operator, reasons in refusals.items()
        for name, reason in reasons.items()
    ]
    gpus = [[name, known.arch, str(known.sm_count)] for name, known in GPUS.items()]
    baselines = [[name, _state_of(name)] for name in BASELINES]
    return [
        Table("Environment", ["item", "value"], [list(fact) for fact in facts.items()], 2),
        Table("Backends", ["operator", "backend", "state"], backends, 3),
        Table("GPUs for precompile", ["name", "architecture", "SMs"], gpus, 2),
        Table("Baselines", ["baseline", "state"], baselines, 2),
    ]


def _state_of(baseline: str) -> str:
    return why_unready(baseline) or (
        "installed; needs a GPU" if why_missing(baseline) else "usable"
    )
