"""Each GPU gets its features and a whole tuning record."""

from dataclasses import replace

import pytest

from harness import A100, H100, SMALL_AMPERE
from rafters.core.device import Feature
from rafters.core.tuning import record_of, tuning

UNKNOWN = replace(H100, capability=(99, 0))


def test_each_section_names_its_card():
    assert {section.card for section in record_of(H100).values()} <= {"H100", "H200"}


@pytest.mark.parametrize("gpu", [A100, SMALL_AMPERE, UNKNOWN], ids=lambda gpu: gpu.arch)
def test_another_gpu_has_the_same_constants_and_no_feature(gpu):
    def names(gpu):
        return {name: vars(section).keys() for name, section in record_of(gpu).items()}

    assert names(gpu) == names(H100)
    assert not tuning(gpu, "strip_attention").preferred
    assert tuning(H100, "strip_attention").preferred
    assert [(H100.has(x), gpu.has(x)) for x in Feature] == [(True, False)] * len(Feature)
