"""The three ways to run tile.cu: a block for a tile, a cluster for one, or several passes."""

from rafters.core.backend import gpu, missing_feature
from rafters.core.device import Feature
from rafters.core.integers import previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.linalg.hadamard import passes
from rafters.linalg.hadamard.cuda import groups, tile
from rafters.linalg.hadamard.cuda.heuristics import schedule_of
from rafters.linalg.hadamard.cuda.schedule import Schedule
from rafters.linalg.hadamard.passes import Pass
from rafters.linalg.hadamard.problem import Problem

_Scheduled = list[tuple[Pass, Schedule | None]]

_LEAST_PART = 2048  # of a segment, for one block of a cluster
_MANY_WAVES = 8


def in_tiles(problem: Problem) -> _Scheduled:
    fused, unfused = passes.single_pass(problem), passes.unfused_pass(problem)
    plain = schedule_of(unfused)
    schedule = problem.quantizer and schedule_of(fused)
    # The two ways to multiply by a base round differently.
    if plain and schedule and schedule.tensor_base == plain.tensor_base:
        return [(fused, schedule)]
    return [(unfused, plain)]


def in_clusters(problem: Problem) -> _Scheduled:
    work = passes.unfused_pass(problem)
    least = max(work.size // tuning(problem.gpu, "hadamard").cluster_part, 2)
    cluster = min(max(_spread(problem), least), gpu(problem).largest_cluster)
    return [(work, schedule_of(work, cluster))]


def in_passes(problem: Problem) -> _Scheduled:
    return [(work, schedule_of(work)) for work in passes.several_passes(problem)]


def cluster_refusal(problem: Problem) -> str | None:
    if problem.transform.order or problem.transform.size < 2 * _LEAST_PART:
        return f"it takes powers of two from {2 * _LEAST_PART}, without a base"
    return missing_feature(problem, Feature.CLUSTERS)


def cluster_is_preferred(problem: Problem) -> bool:
    size, usual = problem.transform.size, int(tuning(problem.gpu, "hadamard").cluster_part)
    if in_tiles(problem)[0][1] is None:
        return size <= usual * gpu(problem).largest_cluster or _spread(problem) > 1
    if problem.quantizer or size < usual:
        return False
    # Such a row fills an SM, whose clock then bounds a tile. On an H200 a tile is still faster.
    is_plain = problem.x.dtype.itemsize == 2 and "signs" not in problem.tensors
    is_many = passes.single_pass(problem).segment_count >= _MANY_WAVES * gpu(problem).sm_count
    if size > usual and is_plain and is_many and not gpu(problem).is_h200:
        return True
    return _spread(problem) >= (8 if size == usual else 2)


def refusal(scheduled: _Scheduled) -> str | None:
    for work, schedule in scheduled:
        if schedule is None:
            return f"{work.size} elements at once do not fit in this GPU's shared memory"
    return None


def launches(scheduled: _Scheduled) -> list[CudaLaunch]:
    found = [tile.launch(work, schedule) for work, schedule in scheduled if schedule]
    return [*found, *groups.following(scheduled[-1][0])]


def _spread(problem: Problem) -> int:
    """Over how many blocks a segment goes to use all SMs. Small ones do best two to an SM."""
    work = passes.single_pass(problem)
    sms, count = gpu(problem).sm_count, work.segment_count
    blocks = previous_power_of_two((2 * sms if sms >= 4 * count else sms) // count)
    return min(blocks, work.size // _LEAST_PART)
