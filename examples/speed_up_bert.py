"""Speeds up the float32 training of a Transformers model with one line, and shows by how much.

It needs `transformers`. The model is BERT-base with random weights, or a tiny one without a GPU.
"""

import copy

import torch
from torch import Tensor, nn
from torch.utils.benchmark import Timer
from transformers import BertConfig, BertForSequenceClassification, BertForTokenClassification

from rafters.linalg import replace_linears

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
SIZES, BATCH, LENGTH = ({}, 32, 256) if DEVICE == "cuda" else (TINY, 2, 8)


def gradients(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    loss = model.eval()(**batch).loss  # without dropout
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()]))


def seconds_per_step(model: nn.Module, batch: dict[str, Tensor]) -> float:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Timer("step()", globals={"step": step}).timeit(20).median


def compare(kind: type, label_shape: tuple[int, ...]) -> float:
    """Returns the cosine between our gradients and float64's."""
    config = BertConfig(**SIZES)
    with torch.device(DEVICE):
        before = kind(config)
        batch = {
            "input_ids": torch.randint(config.vocab_size, (BATCH, LENGTH)),
            "labels": torch.randint(2, label_shape),
        }
    exact = gradients(copy.deepcopy(before).double(), batch)

    after = copy.deepcopy(before)
    count = replace_linears(after)  # the one line

    print(f"{kind.__name__}: replaced {count} layers")
    for name, model in (("nn.Linear", before), ("rafters", after)):
        found = gradients(model, batch).double()
        error = (found - exact).norm() / exact.norm()
        time = seconds_per_step(model, batch)
        print(f"  {name}: {1e3 * time:.1f} ms a step, gradients {error:.1e} from float64")
    return float(torch.cosine_similarity(found, exact, 0))


def main() -> None:
    torch.manual_seed(0)
    by_token = compare(BertForTokenClassification, (BATCH, LENGTH))
    by_sequence = compare(BertForSequenceClassification, (BATCH,))
    print(f"least cosine between our gradients and float64's: {min(by_token, by_sequence):.6f}")


if __name__ == "__main__":
    main()
