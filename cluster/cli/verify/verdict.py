"""What one check has found."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from seriatim.cluster.cli.target import TargetError
from seriatim.cluster.cli.verify.answer import Answer, Json
from seriatim.cluster.cli.verify.server import Refused


@dataclass(frozen=True)
class Failure:
    """One request that broke the promise, and how."""

    case: str
    difference: str
    request: Json


@dataclass
class Verdict:
    """One check's comparisons, failures and notes."""

    num_compared: int = 0
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> Literal["pass", "fail", "skipped"]:
        return "fail" if self.failures else "pass" if self.num_compared else "skipped"

    def judge(self, case: str, request: Json, difference: str | None) -> None:
        self.num_compared += 1
        if difference:
            self.failures.append(Failure(case, difference, request))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def trying(self, case: str, request: Json) -> Iterator[None]:
        """A case that is refused is left out. Any other error fails it."""
        try:
            yield
        except Refused as refusal:
            self.note(f"{case} was refused ({refusal})")
        except TargetError as error:
            self.judge(case, request, str(error))

    async def together(self, *asked: tuple[str, Json, Awaitable[Answer]]) -> list[Answer | None]:
        """The answers of cases that run at once, with None for each that has none."""

        async def attempt(case: str, request: Json, answer: Awaitable[Answer]) -> Answer | None:
            with self.trying(case, request):
                return await answer
            return None

        return await asyncio.gather(*(attempt(*each) for each in asked))
