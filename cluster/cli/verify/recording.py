"""One deployment's requests and answers, kept to compare another with."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from seriatim.cluster.cli.verify.answer import Answer, Choice, Json, difference
from seriatim.cluster.cli.verify.cases import SAMPLED, STORY, plain_cases
from seriatim.cluster.cli.verify.server import Refused, Server
from seriatim.cluster.cli.verify.text import constrained
from seriatim.cluster.cli.verify.verdict import Verdict

FORMAT_VERSION = 1


class RecordingError(Exception):
    """A recording cannot be read or written."""


class Entry(BaseModel):
    """One recorded request and its choices."""

    model_config = ConfigDict(extra="forbid")

    request: Json
    choices: list[Choice] = Field(min_length=1)


class Recording(BaseModel):
    """The file of `seriatim verify --record`."""

    model_config = ConfigDict(extra="forbid")

    format: Literal["seriatim-recording"]
    version: int
    model: str
    fingerprints: list[str]
    cases: dict[str, Entry] = Field(min_length=1)


def read_recording(path: Path) -> Recording:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != "seriatim-recording":
        raise RecordingError(f"{path} is not a recording; --record makes one")
    if data.get("version") != FORMAT_VERSION:
        version = data.get("version")
        raise RecordingError(f"{path} has version {version!r}, and this Seriatim reads {FORMAT_VERSION}")
    try:
        return Recording.model_validate(data)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise RecordingError(
            f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None


async def record(server: Server, verdict: Verdict) -> Recording | None:
    """Each case is asked twice, since an answer that does not repeat here says nothing of another server."""
    cases = plain_cases(server)
    entries = {}
    cases["a long answer"] = server.body("prompt", STORY, **SAMPLED, max_tokens=min(128, server.context // 2))
    cases["several choices"] = server.body("messages", STORY, **SAMPLED, n=3)
    cases["a JSON schema"], _ = constrained(server, {"open": {"type": "boolean"}}, seed=1)
    for case, body in cases.items():
        with verdict.trying(case, body):
            answer = await server.ask(body)
            entries[case] = Entry(request=body, choices=[each for _, each in sorted(answer.choices.items())])
            verdict.judge(f"{case}, asked again", body, difference(answer, await server.ask(body)))
    if not entries:
        return None
    return Recording(
        format="seriatim-recording",
        version=FORMAT_VERSION,
        model=server.model,
        fingerprints=sorted(server.fingerprints),
        cases=entries,
    )


async def replay(server: Server, verdict: Verdict, recording: Recording, with_logprobs: bool) -> None:
    for case, entry in recording.cases.items():
        expected = Answer({index: replace(choice) for index, choice in enumerate(entry.choices)})
        with verdict.trying(case, entry.request):
            try:
                answer = await server.ask(
                    {k: v for k, v in entry.request.items() if with_logprobs or k != "logprobs"}
                )
            except Refused as refusal:
                verdict.judge(case, entry.request, f"it is refused here ({refusal})")
                continue
            if not with_logprobs:
                for choice in (*expected.choices.values(), *answer.choices.values()):
                    choice.tokens = []
            verdict.judge(case, entry.request, difference(expected, answer))
    if recording.model != server.model:
        verdict.note(f"the recording is of the model {recording.model!r}")
    if set(recording.fingerprints) != server.fingerprints:
        verdict.note(f"the recording has another system_fingerprint, {recording.fingerprints}")
