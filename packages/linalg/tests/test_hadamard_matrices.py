"""The matrices are Hadamard's, follow their definitions, and never change."""

import hashlib
import tracemalloc

import pytest
import scipy.linalg
import torch

from rafters.linalg import check_hadamard, hadamard_matrix
from rafters.linalg.hadamard import field
from rafters.linalg.hadamard.matrices import is_known

# Weights that people have stored depend on these. Never edit one.
FROZEN = {
    12: "862ec4fbae3ba2a8",
    20: "feaed270d144e926",
    28: "a24c9c5912c711a9",
    36: "1a7aed2f42a8c71d",
    40: "cc6633448ad46583",
    44: "7608149d896734a0",
    52: "f50db5d0f93762d3",
    60: "2d9332996e4fee2d",
    68: "90f5a68830fdaf41",
    76: "290dc2c593bbcba4",
    100: "89d400ecb6ea82c8",
    108: "52b6a64f00a23e61",
    140: "902eb66771c67a6b",
    148: "1a8964dfe75c61f5",
    180: "d92ea88935135773",
    244: "bb11e92eb43abda3",
    344: "14fa999a81e32bda",
    924: "43a042d7e9d59369",
}
ARRAYS = {  # Williamson's and Goethals and Seidel's, and their doubles
    92: "b6d01decfca780e6",
    116: "5924f37f5afbeb53",
    172: "989de5975199a6da",
    184: "2c72af639a3ccad7",
    232: "e59875414ddf2577",
    428: "f4060b866d5f16dc",
    856: "bcb124a0579a7268",
}


def digest(order):
    entries = hadamard_matrix(order, dtype=torch.int8).numpy().tobytes()
    return hashlib.sha256(entries).hexdigest()[:16]


def test_the_matrices_are_frozen():
    assert {order: digest(order) for order in FROZEN | ARRAYS} == FROZEN | ARRAYS
    everything = "".join(
        digest(order) for order in range(1001) if is_known(order) and order not in ARRAYS
    )
    assert hashlib.sha256(everything.encode()).hexdigest()[:16] == "69f75b452379f56f"


def test_every_known_order_gives_a_hadamard_matrix():
    unknown = [order for order in range(4, 257, 4) if not is_known(order)]
    assert unknown == [156, 188, 236]
    for order in filter(is_known, [*range(260), *ARRAYS]):
        matrix = hadamard_matrix(order)
        assert torch.equal(matrix @ matrix.T, order * torch.eye(order))
        check_hadamard(matrix)


@pytest.mark.parametrize("order", [1, 2, 4, 32, 2048])
def test_powers_of_two_are_scipys(order):
    assert (hadamard_matrix(order).numpy() == scipy.linalg.hadamard(order)).all()


def conference(prime, first_column):
    """By Euler's criterion."""
    symbol = [(pow(a, (prime - 1) // 2, prime) + 1) % prime - 1 for a in range(prime)]
    rows = [[first_column] + [symbol[i - j] for j in range(prime)] for i in range(prime)]
    return torch.tensor([[0] + [1] * prime, *rows], dtype=torch.float32)


def test_the_constructions_are_the_documented_ones_in_their_order():
    two, diagonal = hadamard_matrix(2), torch.tensor([[1.0, -1], [-1, -1]])
    second = torch.kron(conference(5, 1), two) + torch.kron(torch.eye(6), diagonal)
    assert torch.equal(hadamard_matrix(12), second)  # Paley I would serve too
    assert torch.equal(hadamard_matrix(24), conference(23, -1) + torch.eye(24))  # as would doubling
    assert torch.equal(hadamard_matrix(40), torch.kron(two, hadamard_matrix(20)))


@pytest.mark.parametrize(
    ("p", "k", "f"), [(3, 2, [1, 0]), (5, 2, [2, 0]), (7, 2, [1, 0]), (3, 3, [1, 2, 0])]
)
def test_the_fields_polynomials_are_the_documented_ones(p, k, f):
    assert field._modulus(p, k).tolist() == f


@pytest.mark.parametrize("order", [2048, 2004, 2020, 1856])  # Sylvester, Paley I and II, doubling
def test_a_matrix_takes_little_more_memory_than_itself(order):
    tracemalloc.start()
    try:
        hadamard_matrix(order, dtype=torch.int8)
        assert order**2 <= tracemalloc.get_traced_memory()[1] < 1.1 * order**2
    finally:
        tracemalloc.stop()


def test_each_call_gives_a_new_tensor_as_asked():
    hadamard_matrix(12, dtype=torch.int8).zero_()
    assert hadamard_matrix(12, dtype=torch.int8).abs().sum() == 144
    matrix = hadamard_matrix(20, dtype=torch.bfloat16, device="meta")
    assert (matrix.shape, matrix.dtype, matrix.device.type) == ((20, 20), torch.bfloat16, "meta")
    with torch.device("meta"):
        assert hadamard_matrix(4).is_meta


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hadamard_matrix(6), ValueError, "order=6 .* 4, 8, 12"),
        (lambda: hadamard_matrix(0), ValueError, "order=0"),
        (lambda: hadamard_matrix(-4), ValueError, "order=-4"),
        (lambda: hadamard_matrix(156), ValueError, "order=156 .* 152, 160"),
        (lambda: hadamard_matrix(2**20), ValueError, "order=1048576 is too large.* 65536"),
        (lambda: hadamard_matrix(2**89), ValueError, "is too large"),
        (lambda: hadamard_matrix(4.0), TypeError, "order must be an int"),
        (lambda: hadamard_matrix(4, dtype=torch.uint8), TypeError, "dtype must be"),
        (lambda: check_hadamard(hadamard_matrix(4) / 2), ValueError, r"base\[0, 0\] is 0.5"),
        (lambda: check_hadamard(torch.full((1, 1), torch.nan)), ValueError, "is nan"),
        (lambda: check_hadamard(hadamard_matrix(4)[[0, 1, 2, 1]]), ValueError, "rows 1 and 3"),
        (lambda: check_hadamard(hadamard_matrix(4)[:2]), ValueError, "square"),
        (lambda: check_hadamard([[1]]), TypeError, "base must be a torch.Tensor"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
