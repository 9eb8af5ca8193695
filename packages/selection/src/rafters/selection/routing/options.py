"""The options of the router's operators."""

from typing import NamedTuple

SCHEMA = (
    "SymInt k, str score, int groups, int kept_groups, int group_top, bool normalize, float scale"
)


class Options(NamedTuple):
    k: int
    score: str = "softmax"
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 2
    normalize: bool = True
    scale: float = 1.0

    @property
    def is_sigmoid(self) -> bool:
        return self.score == "sigmoid"
