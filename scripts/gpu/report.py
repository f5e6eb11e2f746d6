"""The report: one Markdown file, which is also the only state kept between runs of scripts/gpu-check.

It has a summary, a description of the node, and a section for each phase:

    ## NAME: VERDICT in SECONDS s

    Run on SETTING; TIME; PROGRAM.

        what the phase printed
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from pathlib import Path

TITLE = "# tinkerd GPU check"
SECTION = re.compile(r"^## (\S+): (passed|FAILED|not run) in (\d+) s\n\nRun on (.*?); (.*)\.\n((?:\n| {4}.*\n)*)", re.M)
FIGURE = re.compile(r"(?P<workload>.*?)(?: \((?:eager|compiled)\))?: (?P<value>-?[\d,.]+) (?P<unit>tokens/s|ms a step)")
SECRET = re.compile(r"tml-[\w-]+|(?<=/download/)\S+")  # a key, or a signed link
PEER = "peft-"  # a PyTorch phase's name is this prefix and the name of tinkerd's phase
LONGEST_LINE = 400

GOALS = {
    ("train-8b", "supervised, 8 x 2,048"): "12,000 tokens/s, and 1.3x",
    ("decode-8b", "1 sequence(s) at 1,024 tokens"): "8 ms",
}


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    seconds: float
    lines: list[str]


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str

    def speed(self) -> float:
        return self.value if self.unit == "tokens/s" else 1 / max(self.value, 0.01)

    def __str__(self) -> str:
        return f"{self.value:,.{0 if self.unit == 'tokens/s' else 2}f} {self.unit}"


@dataclass(frozen=True)
class Section:
    name: str
    outcome: Outcome
    setting: str  # figures are compared only between sections with the same setting
    provenance: str

    def figures(self) -> dict[str, Figure]:
        """The best of each workload's variants. A phase that did not pass may not have reached its best."""
        best: dict[str, Figure] = {}
        for match in filter(None, map(FIGURE.fullmatch, self.outcome.lines)):
            figure = Figure(float(match["value"].replace(",", "")), match["unit"])
            best[match["workload"]] = max(figure, best.get(match["workload"], figure), key=Figure.speed)
        return best if self.outcome.verdict == Verdict.PASSED else {}

    def __str__(self) -> str:
        heading = f"## {self.name}: {self.outcome.verdict.value} in {self.outcome.seconds:.0f} s"
        body = "".join(
            f"    {SECRET.sub('[removed]', line)[:LONGEST_LINE]}".rstrip() + "\n" for line in self.outcome.lines
        )
        return f"{heading}\n\nRun on {self.setting}; {self.provenance}.\n\n{body}"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


class Report:
    def __init__(self, path: Path, order: list[str]) -> None:
        """Takes over the sections that the file has. Raises ValueError if it is some other file."""
        self.path, self.order, self.sections = path, order, dict[str, Section]()
        text = path.read_text(errors="replace") if path.exists() else ""
        if text and not text.startswith(TITLE):
            raise ValueError("it exists, and is not a report of this check")
        for name, verdict, seconds, setting, provenance, body in SECTION.findall(text):
            outcome = Outcome(Verdict(verdict), float(seconds), [line[4:] for line in body.strip("\n").splitlines()])
            self.sections[name] = Section(name, outcome, setting, provenance)

    def ordered(self) -> list[Section]:
        return [self.sections[name] for name in self.order if name in self.sections]

    def speed_rows(self) -> list[list[str]]:
        rows = []
        for section in self.ordered():
            if section.name.startswith(PEER):
                continue
            peer = self.sections.get(PEER + section.name)
            theirs = peer.figures() if peer and peer.setting == section.setting else {}
            for workload, ours in section.figures().items():
                other = theirs.get(workload)
                compared = [str(other), f"{ours.speed() / other.speed():.2f}x"] if other else ["", ""]
                rows.append([section.name, workload, str(ours), *compared, GOALS.get((section.name, workload), "")])
        return rows

    def summary(self) -> str:
        verdicts = [[each.name, each.outcome.verdict.value, f"{each.outcome.seconds:.0f} s"] for each in self.ordered()]
        parts = [table(["Phase", "Verdict", "Time"], verdicts)]
        if missing := [name for name in self.order if name not in self.sections]:
            parts.append(f"Not yet tried: {', '.join(missing)}.\n")
        if rows := self.speed_rows():
            parts.append(table(["Phase", "Workload", "tinkerd", "PyTorch + PEFT", "Speed-up", "Goal on an H100"], rows))
        return "\n".join(parts)

    def write(self, facts: dict[str, str]) -> None:
        node = "".join(f"- {name}: {value}\n" for name, value in facts.items())
        parts = [f"{TITLE}\n", self.summary(), f"## The node, at the latest call\n\n{node}", *map(str, self.ordered())]
        self.path.write_text("\n".join(parts))
