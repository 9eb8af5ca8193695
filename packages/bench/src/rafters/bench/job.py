"""What a suite provides to run one of its workloads."""

import importlib
from typing import Protocol, runtime_checkable

import torch

from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import HOST, Series, Workload
from rafters.core import explain


class UnsupportedError(Exception):
    """A baseline does not offer what a workload asks for."""


class Job(Protocol):
    inputs: Inputs
    is_gradient: bool

    def oracle(self) -> Result:
        """The result in float64."""

    def call(self, implementation: str) -> Call:
        """Ours or a baseline, as a function of the inputs. Its `detail`, if any, is reported. One
        that computes an equivalent function, but not the same, brings its own `oracle`, and one
        whose Python loop is not plain its own `eager_timer`. One that `synchronizes` is timed
        without a graph, and one that `overwrites_inputs` gets copies."""

    def kernel(self, backend: str) -> str:
        """The full name of what `backend` runs. Raises ValueError if it refuses the inputs."""


@runtime_checkable
class PartlyChecked(Protocol):
    """A job whose oracle covers an independent part of the work, such as some heads."""

    slack: float
    """What the operator's promise adds to the usual tolerance."""

    def part(self, tensors: Inputs) -> Inputs:
        """That part of the inputs, or of the results."""


@runtime_checkable
class Bounded(Protocol):
    """A job whose operator promises a bound of its own."""

    def bound(self, torch_error: float) -> float:
        """Given the error of the "torch" backend on the same input."""


@runtime_checkable
class Exact(Protocol):
    """A job whose results are right or wrong, with no error to measure."""

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        """What is wrong with the results; None if nothing."""


def kernel_of(call: Call, inputs: Inputs) -> str:
    """Runs one of our calls, and returns the full name of its first operator's kernel."""
    with explain() as calls:
        call(*inputs)
    return calls[0].kernel


def job_of(series: Series, workload: Workload) -> Job:
    """Builds the `Job` of `suites/SUITE/job.py`, on seeded random inputs."""
    folder = HOST if series.name == HOST else f"suites.{series.suite}"
    module = importlib.import_module(f"rafters.bench.{folder}.job")
    generator = torch.Generator(series.device).manual_seed(0)
    job: Job = module.Job(generator, **workload.parameters)
    return job
