"""The options of all the loss's operators. A function leaves those that it lacks as they are."""

from typing import Literal, NamedTuple

Kind = Literal["cross_entropy", "token_logprobs", "logit_statistics"]
"""What is computed from a row of logits. reference.py defines each."""

STATISTICS = 5  # floats for each row

LAYER_SCHEMA = "Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? class_weight"
SCHEMA = (
    "int ignore_index, str reduction, float label_smoothing, float z_loss, float temperature, "
    "float? softcap, SymInt first_class, bool inplace_backward"
)


class Options(NamedTuple):
    ignore_index: int
    reduction: str = "none"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    temperature: float = 1.0
    softcap: float | None = None
    first_class: int = 0  # of the first column, where statistics cover only a part of the classes
    inplace_backward: bool = False
