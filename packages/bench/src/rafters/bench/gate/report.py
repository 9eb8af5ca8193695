"""The gate's verdict, as an exit code and as Markdown for a pull request."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

from rafters.bench.gate.acceptance import ACCEPTABLE, TRAILER
from rafters.bench.gate.rule import REGRESSIONS, Comparison, Outcome
from rafters.bench.tables import Table, microseconds


class Verdict(IntEnum):
    NO_REGRESSION = 0
    REGRESSION = 1
    COULD_NOT_MEASURE = 2


@dataclass(frozen=True)
class Report:
    base: str
    head: str
    suites: list[str]
    """Empty if the change can affect none."""
    setup: str
    comparisons: list[Comparison]
    remarks: list[str]
    edits: dict[str, str] = field(default_factory=dict)
    """By name, what the change did to each workload that it edits or removes."""

    @property
    def verdict(self) -> Verdict:
        outcomes = {c.outcome for c in self.comparisons}
        if outcomes.intersection(REGRESSIONS):
            return Verdict.REGRESSION
        if Outcome.UNDECIDED in outcomes or (self.suites and not self._compared()):
            return Verdict.COULD_NOT_MEASURE
        return Verdict.NO_REGRESSION

    def to_markdown(self) -> str:
        ordered = sorted(self.comparisons, key=lambda c: list(Outcome).index(c.outcome))
        notable = [c for c in ordered if c.outcome is not Outcome.SAME]
        same = [c for c in ordered if c.outcome is Outcome.SAME]
        title = self.verdict.name.lower().replace("_", " ")
        blocks = [f"## Performance gate: {title}", self._summary(), *map(_escaped, self.remarks)]
        if self.edits:
            rows = [[f"`{name}`", _escaped(edit)] for name, edit in self.edits.items()]
            blocks.append(f"This change edits or removes {len(rows)} of the workloads:")
            blocks.append(Table("", ["Workload", "Change"], rows, text_columns=2).to_markdown())
        if notable:
            blocks.append(_table(notable))
        if any(c.outcome in ACCEPTABLE for c in notable):
            blocks.append(
                f"To accept a slowdown, put `{TRAILER}: PATTERN REASON` in a commit message."
            )
        if same:
            summary = f"<summary>{len(same)} unchanged</summary>"
            blocks += [f"<details>{summary}", _table(same), "</details>"]
        return "\n\n".join(blocks)

    def _compared(self) -> int:
        return sum(bool(c.base and c.head) or c.outcome is Outcome.NEW for c in self.comparisons)

    def _summary(self) -> str:
        commits = f"Base {self.base[:8]}, head {self.head[:8]}."
        if not self.suites:
            return f"{commits} No case can be affected, so nothing was measured."
        counts = {o: sum(c.outcome is o for c in self.comparisons) for o in Outcome}
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return (
            f"{commits} Measured {', '.join(self.suites)} {self.setup}: {tally or 'no case ran'}."
        )


def _table(comparisons: list[Comparison]) -> str:
    rows = [
        [
            f"`{c.name}`",
            _escaped(c.kernel),
            (f"**{c.outcome}**" if c.outcome in REGRESSIONS else c.outcome)
            + f" ({_escaped(c.remark)})" * bool(c.remark),
            microseconds(c.base),
            microseconds(c.head),
            f"{c.head / c.base - 1:+.1%}" if c.base and c.head else "",
        ]
        for c in comparisons
    ]
    header = ["Case", "Kernel", "Verdict", "Base us", "Head us", "Change"]
    return Table("", header, rows, text_columns=3).to_markdown()


def _escaped(text: str) -> str:
    """Error messages and reasons must not break the table."""
    return re.sub(r"[\\|*`<\[]", r"\\\g<0>", " ".join(text.split()))
