"""Our ctypes calls of the driver agree with NVIDIA's bindings, and keep the caller's context."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver as nvidia

from harness import current_gpu, has, normal, run_python
from rafters.core import driver, explain, launch, tensor_map
from rafters.core.device import Feature
from rafters.linalg import matmul
from rafters.softmax import softmax


def test_the_launch_config_has_the_drivers_layout():
    names = nvidia.CUlaunchAttributeID
    memory = ctypes.create_string_buffer(launch._ATTRIBUTE.pack(launch._CLUSTER_DIMENSION, 8, 2, 3))
    attribute = nvidia.CUlaunchAttribute(_ptr=ctypes.addressof(memory))
    size = attribute.value.clusterDim
    assert (attribute.id, size.x, size.y, size.z) == (
        names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        8,
        2,
        3,
    )
    pdl = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert pdl == launch._PROGRAMMATIC_STREAM_SERIALIZATION

    config = nvidia.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = 5, 6, 7
    config.hStream, config.numAttrs = 8, 9
    ours = launch._CONFIG.pack(5, 0, 0, 6, 0, 0, 7, 8, 0, 9)
    assert ctypes.string_at(config.getPtr(), len(ours)) == ours
    assert memoryview(ours).cast("Q")[launch._STREAM_WORD] == 8


def test_tensor_maps_have_the_drivers_types():
    for dtype, number in tensor_map._TYPES.items():
        assert nvidia.CUtensorMapDataType(number).name.endswith(f"_{str(dtype)[6:].upper()}")
    assert nvidia.CUtensorMapDataType(tensor_map._TFLOAT32).name.endswith("_TFLOAT32")


@pytest.mark.gpu
def test_an_error_has_its_name():
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        driver.check(1)


@pytest.mark.gpu
def test_a_new_thread_plans_a_new_size():
    a = normal(90, 512, dtype=torch.bfloat16)
    backend = "cuda.wgmma" if has(Feature.WGMMA) else "cuda"
    whole = matmul(a, a.T, backend=backend)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(matmul, a[:77], a.T, backend=backend).result().equal(whole[:77])


GREEN = """
import torch
from cuda.bindings import driver
from rafters.linalg import hadamard_rotate, matmul
from rafters.softmax import softmax

def run(x):
    products = matmul(x, x.T, backend="cuda"), matmul(x, x.T, precision="tf32")
    return softmax(x), hadamard_rotate(x), *products

x = torch.randn(64, 768, device="cuda")
primary = driver.cuCtxGetCurrent()[1]
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
inside = driver.cuCtxGetCurrent()[1]
first = run(x)
print(int(primary) != int(inside) == int(driver.cuCtxGetCurrent()[1]))
torch.cuda.synchronize()
green.pop_context()
torch.cuda.synchronize()
print(all(torch.allclose(a, b, atol=1e-3) for a, b in zip(first, run(x))))
"""


@pytest.mark.gpu
def test_a_green_context_stays_current():
    assert run_python("-c", GREEN).split() == ["True", "True"]


@pytest.mark.gpu
def test_the_driver_allows_our_largest_cluster():
    if not has(Feature.CLUSTERS):
        pytest.skip("needs thread block clusters")
    with explain() as calls:
        softmax(normal(2, 2**18), backend="cuda.cluster")
    (planned,) = calls[0].launches()
    config = ctypes.create_string_buffer(launch._CONFIG.pack(64, 1, 1, 1024, 1, 1, 0, 0, 0, 0))
    function = launch._load(planned.program, planned.gpu.index)
    most = driver.result_of(driver.driver().cuOccupancyMaxPotentialClusterSize, function, config)
    assert planned.cluster == current_gpu().largest_cluster <= most.value


FEW_SMS = """
import torch
from rafters.selection import topk
from rafters.softmax import softmax
row, x = torch.randn(4_000_000, device="cuda"), torch.randn(100_000, 64, device="cuda")
expected = topk(row, 5000).indices, softmax(x, 0), softmax(x[:5000], 0)
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
for _ in range(2):
    found = topk(row, 5000).indices, softmax(x, 0), softmax(x[:5000], 0)
torch.cuda.synchronize()
green.pop_context()
torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
print("same")
"""


@pytest.mark.gpu
def test_kernels_that_want_the_whole_gpu_run_in_a_green_context():
    assert run_python("-c", FEW_SMS).split() == ["same"]
