"""Each GPU gets its features and a whole tuning record."""

from dataclasses import replace

import pytest

from harness import A100, H100, SMALL_AMPERE
from rafters.core.device import GPUS, Feature
from rafters.core.tuning import record_of

UNKNOWN = replace(H100, capability=(99, 0))


def test_each_section_names_its_card():
    assert {section.card for section in record_of(H100).values()} <= {"H100", "H200"}


@pytest.mark.parametrize("gpu", [A100, SMALL_AMPERE, UNKNOWN], ids=lambda gpu: gpu.arch)
def test_another_gpu_has_the_same_constants(gpu):
    def names(gpu):
        return {name: vars(section).keys() for name, section in record_of(gpu).items()}

    assert names(gpu) == names(H100)


def test_each_architecture_has_its_features():
    def features(name):
        return {feature for feature in Feature if GPUS[name].has(feature)}

    assert features("A100") == features("L40S") == set()
    assert features("H100 PCIe") == set(Feature)
    portable = {Feature.CLUSTERS, Feature.PDL, Feature.STMATRIX}
    assert features("B200") == features("RTX 5090") == portable
