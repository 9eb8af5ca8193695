"""Slowdowns that a commit message accepts, with a line `Accept-Slowdown: PATTERN REASON`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from rafters.bench.gate.rule import Comparison, Outcome

TRAILER = "Accept-Slowdown"
ACCEPTABLE = (Outcome.SLOWER, Outcome.MISSING, Outcome.MISTIMED)

_LINE = re.compile(rf"^[ \t]*{TRAILER}:[ \t]*(\S*)(.*)", re.MULTILINE | re.IGNORECASE)


def accept(
    comparisons: Sequence[Comparison], messages: Mapping[str, str]
) -> tuple[list[Comparison], list[str]]:
    """Applies the messages of some commits. Also returns a remark on each line without effect."""
    comparisons, remarks = list(comparisons), []
    for commit, message in messages.items():
        for word, rest in _LINE.findall(message):
            pattern, reason = word.strip("`'\",:"), rest.strip()
            matches = [
                i
                for i, c in enumerate(comparisons)
                if c.outcome in ACCEPTABLE and fnmatchcase(c.name, pattern)
            ]
            if not reason or not matches:
                why = "it matches no slowdown" if reason else "a reason must follow the pattern"
                remarks.append(f"{TRAILER}: {word} in {commit[:8]} has no effect: {why}.")
                continue
            for i in matches:
                remark = f"{comparisons[i].outcome} by {commit[:8]}: {reason}"
                comparisons[i] = replace(comparisons[i], outcome=Outcome.ACCEPTED, remark=remark)
    return comparisons, remarks
