"""One set of tests for machines with and without a GPU."""

import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
NO_GPU = "needs an NVIDIA GPU"
LARGE_BYTES, CONTEXTS_BYTES = 40 << 30, 16 << 30

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if IS_WORKER:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest_plugins = ["natten_checks"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--require-natten", action="store_true", help="likewise without NATTEN")
    parser.addoption(
        "--as-gpu", choices=["sm_80", "sm_86"], help="on Hopper, run an older GPU's kernels"
    )


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: this machine has no usable NVIDIA GPU")
    if config.getoption("--require-natten") and not importlib.util.find_spec("natten"):
        raise pytest.UsageError("--require-natten: run scripts/install_baselines.py first")
    if not HAS_GPU and importlib.util.find_spec("triton"):
        import fast_interpreter

        fast_interpreter.install()
    if arch := config.getoption("--as-gpu"):
        import harness
        import older_gpu

        if not HAS_GPU or torch.cuda.get_device_capability() != (9, 0):
            raise pytest.UsageError("--as-gpu needs a Hopper GPU")
        older_gpu.pretend({"sm_80": harness.A100, "sm_86": harness.SMALL_AMPERE}[arch])


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    import harness
    import thinning

    for i, item in enumerate(items):
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason=NO_GPU))
        elif item.get_closest_marker("large"):
            memory = torch.cuda.get_device_properties().total_memory
            at_once = max(1, (memory - CONTEXTS_BYTES) // LARGE_BYTES)
            item.add_marker(pytest.mark.xdist_group(f"large{i % at_once}"))
            if memory < LARGE_BYTES:
                item.add_marker(pytest.mark.skip(reason="needs 40 GiB of GPU memory"))
    if not harness.EXHAUSTIVE:
        kept = thinning.usual(items)
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    if IS_WORKER:
        thinning.spread(items)
    items.sort(key=lambda item: bool(item.get_closest_marker("large")))  # when the GPU is free


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A smaller GPU may refuse the inputs of a test that is marked `sized_for_hopper`."""
    import harness

    try:
        return (yield)
    except ValueError as error:
        gpu, most = harness.current_gpu(), harness.H100.shared_bytes_per_block
        may_refuse = item.get_closest_marker("sized_for_hopper") and gpu
        if (
            may_refuse
            and gpu.shared_bytes_per_block < most
            and "this GPU's shared memory" in str(error)
        ):
            pytest.skip("needs Hopper's shared memory")
        raise


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and every test again


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_GPU in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{count} GPU tests were skipped: this machine has no GPU")


@pytest.fixture(autouse=True)
def _seed_and_free(request):
    """Each test gets its own random data, the same in every run."""
    torch.manual_seed(int.from_bytes(request.node.nodeid.encode()) % (2**61 - 1))
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 28:  # the other workers need it
        torch.cuda.empty_cache()


@pytest.fixture
def monkeypatch(monkeypatch):
    """A plan serves a whole size class, so none may outlive or hide a patch of the planning."""
    from rafters.core.operator import forget_all_plans

    forget_all_plans()
    yield monkeypatch
    forget_all_plans()


@pytest.fixture
def poisoned():
    """`torch.empty` gives NaN, so that unwritten elements show. On a GPU, see `poison_next`."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
