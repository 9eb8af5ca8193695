"""The series that each suite has for the host's cost of its operator."""

from rafters.bench.workload import HOST, OURS, Series, Workload

LOOPS = ("known-size", "new-sizes", "autocast", "training")


def host_series(suite: str, operator: str, trains: bool = True) -> Series:
    """`operator` is a key of `SMALL_CALLS`. So little is moved that no rate is meant."""
    workloads = tuple(
        Workload(f"{operator}-{loop}", {"operator": operator, "loop": loop}, 1, 0, eager=True)
        for loop in LOOPS
        if trains or loop != "training"
    )
    return Series(suite, HOST, f"Small calls of {operator}", (OURS, "torch"), workloads)
