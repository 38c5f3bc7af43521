"""A run's verdicts, as a table and as JSON."""

from dataclasses import asdict, dataclass, field

from seriatim.cluster.cli.verify.answer import Json
from seriatim.cluster.cli.verify.verdict import Verdict

FORMAT_VERSION = 1


@dataclass
class Report:
    """The verdicts of one run."""

    model: str
    with_logprobs: bool
    fingerprints: list[str] = field(default_factory=list)
    checks: list[tuple[str, str, Verdict]] = field(default_factory=list)  # Each with its name and title.

    def count(self, result: str) -> int:
        return sum(verdict.result == result for _, _, verdict in self.checks)

    def as_json(self) -> Json:
        return {
            "format": "seriatim-verify-report",
            "version": FORMAT_VERSION,
            "model": self.model,
            "fingerprints": self.fingerprints,
            "with_logprobs": self.with_logprobs,
            "checks": {
                name: {"result": verdict.result, **asdict(verdict)} for name, _, verdict in self.checks
            },
        }

    def as_text(self) -> str:
        rows = [("Check", "Result", "Right", "First difference")]
        notes = list[str]()
        for _, title, verdict in self.checks:
            first = next((f"{each.case}: {each.difference}" for each in verdict.failures), "")
            right = f"{verdict.num_compared - len(verdict.failures)} of {verdict.num_compared}"
            rows.append((title, "FAIL" if first else verdict.result, right, first))
            notes += (f"{title}: {note}." for note in verdict.notes)
        if len(self.fingerprints) > 1:
            notes.append("Replies had more than one system_fingerprint, so the replicas are not alike.")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        compared = "text, tokens and logprobs" if self.with_logprobs else "text alone"
        heading = f"{self.model} ({', '.join(self.fingerprints) or 'no fingerprint'}), comparing {compared}"
        total = f"{self.count('pass')} passed, {self.count('fail')} failed, {self.count('skipped')} skipped"
        return "\n".join(map(printable, [heading, "", *table, "", *notes, total]))


def printable(text: str) -> str:
    """A server's words must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
