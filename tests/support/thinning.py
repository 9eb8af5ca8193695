"""Which tests `make test` runs, and in what order. `make test-all` leaves none out."""

import random
from collections import Counter, defaultdict

# Files whose tests start processes or compile for long. Run late, one would hold up the end.
_SLOW = (
    "sanitizer",
    "build",
    "gate",
    "asv",
    "replay",
    "packaging",
    "distributed",
    "new_suite",
    "as_natten",
    "tools",
)


def usual(items):
    """Leaves out what is marked `exhaustive`, and thins out each `sweep`."""
    items = [item for item in items if not item.get_closest_marker("exhaustive")]
    sweeps, dropped = defaultdict(list), set()
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            by = (_value(item, name) for name in mark.kwargs.get("by", ["backend"]))
            # A case that is skipped here must not stand in for one that runs.
            is_skipped = bool(item.get_closest_marker("skip"))
            sweeps[item.path, item.originalname, is_skipped, *by].append(item)
    for cases in sweeps.values():
        most = cases[0].get_closest_marker("sweep").kwargs.get("most")
        values = [{(name, _value(case, name)) for name in case.callspec.params} for case in cases]
        kept = {cases[i] for i in covering(values, seed=cases[0].name)[:most]}
        dropped |= set(cases) - kept
    return [item for item in items if item not in dropped]


def _value(item, name):
    return repr(item.callspec.params[name])


def covering(cases, seed):
    """The indices of few cases that between them have every value. Each case is a set of them."""
    left, uses, chosen = list(range(len(cases))), Counter(), []
    random.Random(seed).shuffle(left)
    while left := [i for i in left if not all(uses[value] for value in cases[i])]:
        chosen.append(min(left, key=lambda i: sum(uses[value] for value in cases[i])))
        uses.update(cases[chosen[-1]])
    return chosen


def spread(items):
    """Shuffles them, the same way in each worker, with the slow files first.

    Neighbouring tests need the same kernels. Run at once, each worker would compile those itself,
    instead of finding them in the caches.
    """
    random.Random(0).shuffle(items)
    items.sort(key=lambda item: not item.path.stem.endswith(_SLOW))
