"""A grid that is sharded among processes joined by gloo. Each runs this file as a script."""

import copy
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from attention_checks import FUNCTIONS, TRAINED, keys_of, plain_call, positions_of
from border_calls import call_with, each_border
from harness import DEVICE, ROOT, few_or_all, normal, rarely, run_python
from rafters.attention import NeighborhoodAttention2D, compat, na1d, na2d
from rafters.attention.sharding import slab_of
from rafters.attention.window import Window
from rafters.core import explain
from rafters.core.axes import Sharding

_ON_THE_GRID = ("query", "key", "value", "key_mask")


def windows_on(length):
    for size, dilation in itertools.product(range(1, length + 2), range(1, 6)):
        for stride in range(1, min(size, 4) + 1):
            yield from each_border(length, size, stride, dilation)


@pytest.mark.parametrize("length", few_or_all([1, 7, 12], range(1, 25)))
def test_a_slab_has_just_the_halo_and_keeps_each_window(length):
    for window, count in itertools.product(windows_on(length), (2, 3, 5)):
        for shard in map(Sharding(length, count, 0, None).shard, range(count)):
            slab, queries, step = slab_of(window, shard), range(*shard), window.dilation
            seen = [[i % step + step * t for t in positions_of(i, *window)] for i in queries]
            halo = (min(map(min, seen)), max(map(max, seen)) + 1) if seen else shard
            if window.wrap and halo[1] - halo[0] >= length:
                assert slab.keys == slab.extent == (0, length)
                continue
            start, alone = slab.extent.start, window._replace(length=slab.extent.size, wrap=False)
            assert slab.keys == halo, (window, shard)
            assert [[start + j for j in keys_of(i - start, *alone)] for i in queries] == seen


class Traffic(TorchDispatchMode):
    """The names of the collectives, and the bytes that this process gets from all-to-alls."""

    def __init__(self):
        super().__init__()
        self.names, self.received = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that its own collectives come here
        if "c10d" in func.namespace:
            self.names.add(name := func.overloadpacket.__name__)
            self.received += args[0].nbytes if name == "alltoall_base_" else 0
        return func(*args, **(kwargs or {}))


def spread(x, mesh, dims):
    placements = [Shard(dim) if dim < x.ndim else Replicate() for dim in dims]
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def compare(call, mesh, *dims, backend="auto", wrapper=lambda function: function, **tolerances):
    """With the call on whole tensors, gradients included. Each axis of the mesh shards a dim."""
    function = FUNCTIONS[call.arguments["query"].ndim - 3]
    arguments = {
        name: spread(x, mesh, dims) if name in _ON_THE_GRID else x
        for name, x in call.arguments.items()
    }
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items() if name in TRAINED}
    results = wrapper(function)(**arguments | leaves, return_lse=True, backend=backend)
    grads = [
        distribute_tensor(g, mesh, x.placements, src_data_rank=None)
        for g, x in zip(call.grads, results, strict=False)
    ]
    gradients = torch.autograd.grad(results[: len(grads)], [*leaves.values()], grads)
    for (name, expected), x in zip(call.on(backend).items(), (*results, *gradients), strict=True):
        if isinstance(x, DTensor):
            expected = distribute_tensor(
                expected, mesh, x.placements, src_data_rank=None
            ).to_local()
            x = x.to_local()
        assert_close(
            x, expected, **tolerances, msg=lambda text, name=name: f"{name}: {text} in {call}"
        )
    assert results[0].to_local().is_contiguous()
    return results[0].placements


def random_call(rng, rank):
    windows = [
        rng.choice([*windows_on(rng.choice([1, 2, 4, 5, 6, 8, 12][: 9 - 2 * rank + 1]))])
        for _ in range(rank)
    ]
    if rng.random() < 0.4:
        windows[0] = rng.choice([w for w in windows_on(rng.choice([4, 8, 12])) if w.wrap])
    rng.shuffle(windows)
    grid, size, *_ = zip(*windows, strict=True)
    call = call_with(windows, 3, torch.float64, batch=2, heads=2)
    optional = [
        {"rpb": normal(2, *(2 * k - 1 for k in size)).double()},
        {"key_mask": normal(2, *grid) < 0.5},
        {name: normal(2, 2, 2, 3).double() for name in ("additional_keys", "additional_values")},
    ]
    for more in rng.sample(optional, rng.randint(0, 3)):
        call.arguments |= more
    call.grads += [normal(2, *grid, 2).double()] * rng.randint(0, 1)
    return call


def check_random_calls(mesh):
    """Their shards are uneven or empty, and their halos span several."""
    rng = random.Random(mesh.size())
    for seed in range(few_or_all(24, 400)):
        rank = 1 + seed % 3
        dim = rng.randint(1, rank)
        assert compare(random_call(rng, rank), mesh, dim) == (Shard(dim),)


def check_only_halos_move(mesh):
    """Forward, a process gets the keys that its queries see. Backward, it gets a gradient from each
    process that saw one of its own."""
    cases = [(30, 5, 1, 1, False), (29, 5, 1, 2, True), (30, 4, 1, 3, False, True)]
    cases += [(9, 8, 1, 1, False), (30, 6, 3, 1, False, True), (30, 5, 5, 1, False)]
    for window in itertools.starmap(Window, cases):
        shards = [set(x.tolist()) for x in torch.arange(window.length).chunk(mesh.size())]
        halos = [{j for i in shard for j in keys_of(i, *window)} - shard for shard in shards]
        q, k, v = (
            spread(normal(2, 3, window.length, 2, n), mesh, [2]).requires_grad_() for n in (8, 8, 4)
        )
        mask = spread(normal(2, 3, window.length) < 1, mesh, [2])
        size, *rest = zip(Window(3, 3, 1, 1, False)[1:], window[1:], strict=True)
        options = dict(zip(("stride", "dilation", "is_causal", "wrap"), rest, strict=True))
        with Traffic() as forward:
            out = na2d(q, k, v, size, **options, key_mask=mask)
        with Traffic() as backward:
            out.backward(out.detach())
        rank, of_k_and_v = mesh.get_rank(), 2 * (8 + 4) * 4
        assert forward.names == backward.names == ({"alltoall_base_"} if any(halos) else set())
        assert forward.received == len(halos[rank]) * 2 * 3 * (of_k_and_v + 1), window
        assert q.grad.placements == k.grad.placements == v.grad.placements == (Shard(2),)
        assert backward.received == sum(len(x & shards[rank]) for x in halos) * 2 * 3 * of_k_and_v


def check_a_layer(mesh):
    whole = NeighborhoodAttention2D(8, 2, 3, wrap=(False, True), rel_pos_bias=True).double()
    x, mask = normal(2, 5, 7, 8).double(), normal(2, 5, 7) < 1
    expected = torch.autograd.grad(whole(x, mask).square().sum(), [*whole.parameters()])
    for layer, dim in ((whole, 2), (distribute_module(copy.deepcopy(whole), mesh), 1)):
        with Traffic() as traffic:
            out = layer(spread(x, mesh, [dim]), mask)
        assert (traffic.names, out.placements) == ({"alltoall_base_"}, (Shard(dim),))
        found = torch.autograd.grad(out.square().sum().full_tensor(), [*layer.parameters()])
        assert_close([g.full_tensor() if layer is not whole else g for g in found], [*expected])


def check_heads_first_and_second_derivatives(mesh):
    def derivatives(x):
        out = compat.natten1d(x, x, x, 3)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return out, first, *torch.autograd.grad(first.square().sum(), x)

    x = normal(2, 2, 7, 4).double()
    found = derivatives(spread(x, mesh, [2]).requires_grad_())
    assert found[0].to_local().is_contiguous()
    assert_close([y.full_tensor() for y in found], [*derivatives(x.requires_grad_())])


def check_misplaced_shards_are_refused(mesh):
    x = DTensor.from_local(
        normal(1, 5, 1, 4), mesh, [Shard(1)], shape=(1, 6, 1, 4), stride=(24, 4, 4, 1)
    )
    with pytest.raises(ValueError, match=r"query has 5 of 6 on axis 1 .* torch\.chunk would put"):
        na1d(x, x, x, 3)


def check_compiled(mesh):
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    call = plain_call((2, 4, 9, 2, 4), 3, wrap=(False, True))
    call.grads += [normal(2, 4, 9, 2)]  # PyTorch cannot make up a DTensor's missing gradient
    compare(call, mesh, 2, wrapper=compiled)


def check_a_mesh_with_two_axes(_):
    mesh, rng = init_device_mesh("cpu", (2, 2)), random.Random(0)
    for dims in [(1, 2), (2, 1), (0, 1), (2, 3)] * 10:
        assert compare(random_call(rng, 2), mesh, *dims) == tuple(map(Shard, dims))
    assert compare(plain_call((1, 12, 1, 4), 5), mesh, 1, 1) == (Shard(1), Replicate())


def check_the_kernels(_):
    """On one GPU. A halo's gradient is rounded in each process that adds to it."""
    mesh = init_device_mesh(DEVICE, (2,), backend_override={0: "gloo"})
    for backend, dim, size in (("cuda.strip", 32, 7), ("cuda.wgmma", 64, 20), ("triton", 72, 3)):
        for wrap in (False, True):
            call = plain_call((1, 21, 90, 2, dim), size, torch.float16, wrap=wrap)
            with explain() as calls:
                compare(call, mesh, 2, backend=backend, atol=5e-3, rtol=5e-3)
            assert {x.kernel.split(".")[0] for x in calls} == {backend.split(".")[0]}


CHECKS = {
    ("cpu", 2): [check_random_calls, check_only_halos_move, check_a_layer, check_compiled],
    ("cpu", 3): [
        check_random_calls,
        check_only_halos_move,
        check_heads_first_and_second_derivatives,
        check_misplaced_shards_are_refused,
    ],
    ("cpu", 4): [check_random_calls, check_a_mesh_with_two_axes],
    ("cuda", 2): [check_the_kernels],
}


@pytest.mark.parametrize(
    ("device", "count"),
    [("cpu", 2), ("cpu", 3), rarely("cpu", 4), pytest.param("cuda", 2, marks=pytest.mark.gpu)],
)
def test_in_processes(device, count, tmp_path):
    def process(rank):
        visible = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        arguments = (__file__, rank, count, tmp_path / "store")
        return run_python(*arguments, OMP_NUM_THREADS=1, **visible).split()

    with ThreadPoolExecutor(count) as pool:
        names = [check.__name__ for check in CHECKS[device, count]]
        assert list(pool.map(process, range(count))) == [names] * count


def test_the_globe_example_learns_the_same_under_torchrun():
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    alone, sharded = (
        [float(word.strip(",")) for word in output.split() if "." in word]
        for launcher in ((), torchrun)
        for output in [run_python(*launcher, ROOT / "examples/train_globe.py")]
    )
    assert len(alone) == 2
    assert min(alone) > 0.99
    assert sharded == pytest.approx(alone, abs=5e-4)


if __name__ == "__main__":
    own_rank, processes = map(int, sys.argv[1:3])
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=own_rank, world_size=processes)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    torch.manual_seed(0)
    for check in CHECKS[DEVICE, processes]:
        check(init_device_mesh("cpu", (processes,)))
        print(check.__name__)
    dist.destroy_process_group()
