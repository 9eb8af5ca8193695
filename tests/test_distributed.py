"""DTensors, DDP and FSDP2, in two processes joined by gloo. Each runs this file as a script."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from harness import DEVICE, few_or_all, run_python
from operators import CASES, MERGE, weights_for
from rafters.attention import NeighborhoodAttention2D
from rafters.linalg import hadamard_rotate, matmul, replace_linears
from rafters.selection import topk
from rafters.softmax import log_softmax

BY_NAME = {str(case): case for case in CASES}


def spread(case, tensors, mesh, *letters):
    """Each axis of the mesh shards the axis with its letter. Tensors with none stay plain."""
    found = {}
    for name, x in tensors.items():
        axes = case.axes(name)
        placements = [Shard(axes.index(a)) if a in axes else Replicate() for a in letters]
        is_plain = not set(axes) & set(letters)
        found[name] = x if is_plain else distribute_tensor(x, mesh, placements, src_data_rank=None)
    return found


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compare(case, mesh, *letters, stays=True, run=None, **sizes):
    """With the call on plain tensors, gradients included. Returns the sharded results."""
    tensors = case.make(torch.float64, **sizes)
    leaves = {
        name: x.detach().requires_grad_(case.differentiable and x.is_floating_point())
        for name, x in spread(case, tensors, mesh, *letters).items()
    }
    with CommDebugMode() as traffic:
        results = case(leaves, "auto")
    assert (traffic.get_total_counts() == 0) == stays, (case, letters, traffic.get_comm_counts())
    results = run(leaves) if run else results
    assert all(isinstance(x, DTensor) for x in results)

    found = [whole(x) for x in results]
    if case.differentiable:
        varied = [x for x in found if x.is_floating_point()]
        floats = [x for x in leaves.values() if x.requires_grad]
        found += map(whole, torch.autograd.grad(varied, floats, [*map(weights_for, varied)]))
    expected = case.step(tensors, "auto")
    assert_close(found, list(expected), msg=lambda text: f"{case} over {letters}: {text}")
    return results


def check_every_operator(mesh):
    """Two parts of three are uneven, and of one leave a process with nothing."""
    for case in [*CASES, MERGE]:
        first = case.axes(next(iter(case.tensors)))
        for letter in sorted(set("bhr") & set(first)):
            for size in few_or_all([3], [4, 3]) + [1] * (letter == "b"):
                results = compare(case, mesh, letter, **{letter: size})
                assert results[0].placements == (Shard(first.index(letter)),), (case, letter)


def check_other_axes_are_gathered(mesh):
    for name in ("softmax", "topk", "topk_indices", "hadamard_rotate", "na1d_qk"):
        assert compare(BY_NAME[name], mesh, "n", stays=False)[0].placements == (Replicate(),)


def check_shared_key_heads(mesh):
    shapes = {"query": "b n h 8", "key": "b n g 8", "value": "b n g 8"}
    grouped = replace(BY_NAME["na1d"], tensors=shapes)
    assert compare(grouped, mesh, "h", h=8, g=4)[0].placements == (Shard(2),)
    compare(grouped, mesh, "h", h=6, g=3, stays=False)  # a key head would straddle the two


def check_tensor_parallel_products(mesh):
    layer = replace(BY_NAME["matmul"], tensors={"a": "b r n", "b": "n c"}, sizes={"c": 5})
    for letter, placement in {"b": Shard(0), "c": Shard(2), "n": Partial()}.items():
        assert compare(layer, mesh, letter)[0].placements == (placement,)
    assert compare(replace(layer, tensors={"a": "n", "b": "n"}), mesh, "n")[0].ndim == 0


def check_a_bias_is_added_once(mesh):
    layer = replace(BY_NAME["linear"], tensors={"x": "b r n", "weight": "c n", "bias": "c"})
    for letter in "bcn":
        compare(layer, mesh, letter, stays=letter != "n", c=6)
    plain = torch.nn.Linear(8, 6)
    ours, x = parallelize_module(copy.deepcopy(plain), mesh, RowwiseParallel()), torch.randn(3, 8)
    assert replace_linears(ours) == 1
    assert_close(ours(x.chunk(2, -1)[mesh.get_rank()]), plain(x))


def check_sharded_classes(mesh):
    """Only each row's statistics move. Of one class, a process gets none."""
    for name in (
        "cross_entropy",
        "token_logprobs",
        "linear_cross_entropy",
        "linear_token_logprobs",
    ):
        case = BY_NAME[name]
        shapes = {
            k: x.replace("72", "c") if "x" in case.tensors else x.replace("n", "c")
            for k, x in case.tensors.items()
        }
        case = replace(case, tensors=shapes)
        assert compare(case, mesh, "c", stays=False, c=9)[0].placements == (Replicate(),)
        compare(replace(case, function=with_one_class(case.function)), mesh, "c", stays=False, c=1)
        tensors = spread(case, case.make(torch.float32, c=900), mesh, "c")
        with Gathered() as gathered:
            case.step(tensors, "auto", lambda x, case=case: [y.to_local() for y in case(x, "auto")])
        assert gathered.shapes == [(1, 2, 3, 5)]
        if "reduction" in case.options:
            options = case.options | {"reduction": "mean"}
            options["class_weight" if "x" in shapes else "weight"] = torch.rand(9).double()
            for letter in "cb":
                (loss,) = compare(replace(case, options=options), mesh, letter, stays=False, c=9)
                assert loss.placements == (Replicate(),)


def with_one_class(function):
    def call(**arguments):
        name = "target" if "target" in arguments else "tokens"
        return function(**arguments | {name: arguments[name].clamp(max=0)})

    return call


class Gathered(TorchDispatchMode):
    """The shapes of the tensors that a process sends to all-gathers."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "allgather" in func.name().replace("_", ""):
            self.shapes.append(tuple(args[func.namespace == "c10d"].shape))
        return func(*args, **(kwargs or {}))


def check_a_mesh_with_two_axes(_):
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape)
        assert compare(BY_NAME["na2d"], mesh, "b", "h")[0].placements == (Shard(0), Shard(3))


def check_out(mesh):
    x = torch.randn(5, 8)
    rows, columns = (distribute_tensor(x.clone(), mesh, [Shard(axis)]) for axis in (0, 1))
    version = rows._version
    assert hadamard_rotate(rows, out=rows) is rows
    assert rows._version > version
    assert_close(rows.full_tensor(), hadamard_rotate(x))
    assert_close(matmul(x, torch.eye(8) * 2, out=columns).full_tensor(), 2 * x)
    with pytest.raises(ValueError, match=r"out has placements .* give it \(Replicate"):
        hadamard_rotate(rows, out=columns)
    elsewhere = distribute_tensor(x.T, init_device_mesh("cpu", (1, 2)), [Replicate()] * 2)
    with pytest.raises(ValueError, match=r"b is on DeviceMesh.*with a"):
        matmul(rows, elsewhere)


def check_compiled(mesh):
    calls = [("matmul", "n"), ("softmax", "r"), ("na2d", "h"), ("topk_indices", "b")]
    calls += [("cross_entropy", "n"), ("linear_token_logprobs", "r")]
    for name, letter in few_or_all(calls[:1], calls):
        case = BY_NAME[name]
        torch.compiler.reset()
        run = torch.compile(lambda x, c=case: c(x, "auto"), fullgraph=True, backend="aot_eager")
        compare(case, mesh, letter, stays=name != "cross_entropy", run=run)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = NeighborhoodAttention2D(64, 2, 3, dilation=2, rel_pos_bias=True)
        self.head = nn.Parameter(torch.randn(64, 10))

    def forward(self, x):
        features = hadamard_rotate(self.attention(x).mean((1, 2)))
        return topk(log_softmax(matmul(features, self.head)), 3).values.mean()


def check_training(mesh, device="cpu"):
    """Each process takes half of the batch, and ends with the weights that all of it gives."""
    model, x = Model().to(device), torch.randn(4, 6, 7, 64).to(device)
    trained = [(nn.parallel.DistributedDataParallel(copy.deepcopy(model)), x.chunk(2))]
    if device == "cpu":  # two processes cannot share a GPU in FSDP2's collectives
        sharded = copy.deepcopy(model)
        fully_shard(sharded.attention, mesh=mesh)
        trained.append((fully_shard(sharded, mesh=mesh), x.chunk(2)))
    for module, parts in [(model, (x, x)), *trained]:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            module(parts[dist.get_rank()]).backward()
            optimizer.step()
        assert_close([*map(whole, module.parameters())], [*model.parameters()], atol=1e-5, rtol=0)


def check_the_kernels(_):
    """Local tensors on one GPU, which gloo is never asked to move."""
    mesh = init_device_mesh("cuda", (2,), backend_override={0: "gloo"})
    for case in CASES:
        shards = spread(case, case.make(torch.float16, b=4), mesh, "b")
        own = {k: x.to_local() if isinstance(x, DTensor) else x for k, x in shards.items()}
        found = [x.to_local() for x in case(shards, "auto")]
        assert_close(found, list(case(own, "auto")), atol=0, rtol=0)
    check_training(mesh, "cuda")


ON_THE_CPU = [
    check_every_operator,
    check_other_axes_are_gathered,
    check_shared_key_heads,
    check_tensor_parallel_products,
    check_a_bias_is_added_once,
    check_sharded_classes,
    check_a_mesh_with_two_axes,
    check_out,
    check_compiled,
    check_training,
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_two_processes(device, tmp_path):
    def process(rank):
        visible = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        return run_python(__file__, rank, tmp_path / "store", OMP_NUM_THREADS=1, **visible).split()

    checks = ON_THE_CPU if device == "cpu" else [check_the_kernels]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(process, range(2))) == [[check.__name__ for check in checks]] * 2


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    torch.manual_seed(0)
    for check in ON_THE_CPU if DEVICE == "cpu" else [check_the_kernels]:
        check(init_device_mesh("cpu", (2,)))
        print(check.__name__)
    dist.destroy_process_group()
