"""What the tests of the Hadamard transforms share. The oracle is SciPy's matrix in float64."""

import functools

import scipy.linalg
import torch

from harness import DEVICE, assert_accurate, assert_same_bits, poison_next
from rafters.linalg import hadamard_matrix, hadamard_quantize, hadamard_rotate, hadamard_transform
from rafters.linalg.hadamard.reference import quantize
from rafters.linalg.hadamard.transform import Quantizer

FP8 = torch.float8_e4m3fn


@functools.cache
def sylvester(order):
    return torch.from_numpy(scipy.linalg.hadamard(order)).to(DEVICE, torch.float64)


def product(x, size, base=None):
    """Each block times kron(base, SciPy's matrix). That is itself a kron of smaller ones."""
    factors = [] if base is None else [base.double()]
    rest = size // (1 if base is None else len(base))
    while rest > 1:
        factors.append(sylvester(min(rest, 1024)))
        rest //= len(factors[-1])
    y, inner = x.double(), size
    for factor in factors:
        inner //= len(factor)
        y = torch.einsum("ij,bjc->bic", factor, y.reshape(-1, len(factor), inner))
    return y.reshape(x.shape)


def exact_transform(x, scale=1.0):
    width = x.shape[-1]
    size = 1 << (width - 1).bit_length()
    return product(torch.nn.functional.pad(x, (0, size - width)), size)[..., :width] * scale


def exact_rotation(x, block_size=None, signs=None, base=None, inverse=False):
    size = block_size or x.shape[-1]
    if base is None and (odd := size // (size & -size)) > 1:
        base = hadamard_matrix(4 * odd, device=x.device)
    signs = 1 if signs is None else signs.double()
    if inverse:
        return product(x, size, None if base is None else base.T) * signs / size**0.5
    return product(x.double() * signs, size, base) / size**0.5


def random_signs(width, dtype=torch.float32):
    return (torch.randint(2, (width,), device=DEVICE) * 2 - 1).to(dtype)


def random_base(order, dtype=torch.float32):
    """A Hadamard matrix that is not symmetric."""
    base = hadamard_matrix(order, device=DEVICE)[torch.randperm(order)]
    return (base * random_signs(order)).to(dtype)


def check_transform(x, backend, scale=1.0):
    before = x.clone()
    poison_next(x)
    result = hadamard_transform(x, scale, backend=backend)
    assert result.is_contiguous()
    assert_same_bits(x, before)
    plain = hadamard_transform(x, scale, backend="torch")
    assert_accurate(result, exact_transform(x, scale), plain)
    return result


def check_rotation(x, backend, **options):
    poison_next(x)
    result = hadamard_rotate(x, **options, backend=backend)
    plain = hadamard_rotate(x, **options, backend="torch")
    assert_accurate(result, exact_rotation(x, **options), plain)
    return result


def check_quantization(x, backend, group_size=128, dtype=FP8, pow2_scale=False, **rotation):
    """The result is that of the separate steps, bit for bit."""
    expected = quantize(
        check_rotation(x, backend, **rotation), Quantizer(group_size, dtype, pow2_scale)
    )
    codes, scales = hadamard_quantize(
        x, group_size=group_size, dtype=dtype, pow2_scale=pow2_scale, **rotation, backend=backend
    )
    assert_same_bits(scales, expected[1])
    assert_same_bits(codes, expected[0])
    return codes, scales
