"""What a suite provides to run one of its workloads."""

import importlib
from typing import Protocol

import torch

from rafters.bench.timer import Call, Inputs
from rafters.bench.workload import Series, Workload


class Job(Protocol):
    inputs: Inputs
    is_gradient: bool

    def oracle(self) -> torch.Tensor:
        """The result in float64."""

    def call(self, implementation: str) -> Call:
        """Ours or a baseline, as a function of the inputs."""

    def kernel(self, backend: str) -> str:
        """The full name of what `backend` runs. Raises ValueError if it refuses the inputs."""


def job_of(series: Series, workload: Workload) -> Job:
    """Builds the `Job` of `suites/SUITE/job.py`, on seeded random inputs."""
    module = importlib.import_module(f"rafters.bench.suites.{series.suite}.job")
    generator = torch.Generator(series.device).manual_seed(0)
    job: Job = module.Job(generator, **workload.parameters)
    return job
