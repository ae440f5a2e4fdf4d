"""A measured figure, and how it is shown."""

import statistics
from dataclasses import dataclass


@dataclass
class Figure:
    work: str
    who: str
    unit: str
    samples: list[float]
    note: str = ""

    @property
    def median(self):
        return statistics.median(self.samples)

    def row(self):
        spread = f"{_number(min(self.samples))} to {_number(max(self.samples))}"
        cells = self.work, self.who, f"{_number(self.median)} {self.unit}"
        return f"| {' | '.join(cells)} | {spread if self.samples[1:] else ''} | {self.note} |"


HEADER = "| Work | Who | Median | Spread | |\n|---|---|---|---|---|"


def in_turns(work, contenders, rounds):
    """The rate of each, after a warm-up. They alternate, as the machine's speed may drift."""
    _warm_up, *results = [[rate() for rate in contenders.values()] for _ in range(rounds + 1)]
    for who, samples in zip(contenders, zip(*results, strict=True), strict=True):
        yield Figure(work, who, "/s", [*samples])


def latency(work, who, seconds):
    """The spread is from the fastest to the slowest, and the note gives p99."""
    milliseconds = [value * 1000 for value in seconds]
    p99 = statistics.quantiles(milliseconds, n=100, method="inclusive")[98]
    return Figure(work, who, "ms", milliseconds, f"p99 {_number(p99)} ms of {len(seconds):,}")


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
