"""The loss's kernels compile for each GPU without spills, and compute-sanitizer finds nothing."""

import sys

import pytest
import torch

from harness import A100, H100, each_tool, rarely, run_python, run_sanitized
from rafters import softmax
from rafters.bench.kernels import calls_of, resource_usage
from rafters.core import explain
from rafters.softmax.loss import one_pass
from rafters.softmax.loss.linear.scatter import scatter_add
from rafters.softmax.loss.options import Options


def call_all(shapes, device, backend, **options):
    """Each of the four functions, with its backward."""
    for rows, classes in shapes:
        made = {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
        logits, x, weight = (
            torch.randn(n, **made) for n in ((rows, classes), (rows, 8), (classes, 8))
        )
        target = torch.arange(rows, device=device) * (classes - 1) // 2  # the later are no classes
        both = {"backend": backend, "softcap": options.get("softcap")}
        own = (
            {"label_smoothing": 0.1, "weight": torch.ones(classes, device=device)}
            if options
            else {}
        )
        softmax.cross_entropy(logits, target, **both, **own).backward()
        if not options and backend == "cuda":
            one_pass.mean((logits, target, None), Options(-100, "mean"), backend).backward()
            scatter_add(
                weight.detach(), target % classes, x.detach()[:, 0].clone(), x.detach(), backend
            )
        softmax.token_logprobs(logits * 1, target, inplace_backward=True, **both)[
            1
        ].sum().backward()
        (softmax.linear_cross_entropy(x, weight, target, **both) / 3).backward()
        softmax.linear_token_logprobs(x, weight, target, **both)[0].sum().backward()


def compile_all(gpu):
    """Prints each kernel's name and its most bytes of spills. Triton must not be interpreting."""
    for backend in ("cuda", "triton"):
        calls = calls_of(lambda b=backend: call_all([(4096, 50_257)], "meta", b), gpu)
        own = [call for call in calls if call.kernel.startswith(backend)]
        spills = [resource_usage(x.cubin())["STACK"] for call in own for x in call.launches()]
        print(backend, max(spills))


@pytest.mark.parametrize("gpu", ["H100", rarely("A100")])
def test_every_kernel_compiles_without_spills(gpu):
    printed = run_python(__file__, gpu, TRITON_INTERPRET=None)
    assert printed.split() == ["cuda", "0", "triton", "0"]


@pytest.mark.gpu
@each_tool
def test_sanitizer_is_clean(tool):
    assert {"cuda.rows", "cuda.rescale"} <= set(run_sanitized(tool, __file__).split())


if __name__ == "__main__" and sys.argv[1:]:
    compile_all({"H100": H100, "A100": A100}[sys.argv[1]])
elif __name__ == "__main__":
    with explain() as calls:
        call_all([(5, 7), (5, 1001), (4, 9003), (4, 70_001)], "cuda", "cuda")
        call_all([(5, 1001), (4, 70_001)], "cuda", "cuda", softcap=3.0)
    torch.cuda.synchronize()
    print(*{call.kernel for call in calls})
