"""The checks whose right answer is known: JSON, stop strings and split characters."""

import json
from collections.abc import Iterator
from itertools import accumulate

import jsonschema

from seriatim.cluster.cli.verify.answer import Answer, Choice, Json, difference, text_difference
from seriatim.cluster.cli.verify.cases import SAMPLED, STORY, warm
from seriatim.cluster.cli.verify.server import Server
from seriatim.cluster.cli.verify.verdict import Verdict

_RARE = "𓆏🪼𐍈鱻🦤ꙮ"  # No vocabulary has a token for each of these.
_UNFINISHED = "some answers ran out of tokens, and could not be judged"
_NEVER = "§§§"
_NUM_ALSO_ALONE = 3


def constrained(server: Server, properties: Json, seed: int) -> tuple[Json, Json]:
    """A body and its schema. A model that reasons first needs the room."""
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "record", "strict": True, "schema": schema}}
    fields = SAMPLED | {"seed": seed, "response_format": form, "max_tokens": min(1024, server.context // 2)}
    return server.body("messages", "Answer at once with any small JSON record.", **fields), schema


def _judge_json(verdict: Verdict, case: str, body: Json, schema: Json, answer: Answer) -> bool:
    """Returns whether it had finished."""
    choice = answer.choices[0]
    fault = None
    if choice.finish_reason == "length":
        verdict.note(_UNFINISHED)
        return False
    try:
        jsonschema.validate(json.loads(choice.text), schema)
    except json.JSONDecodeError as error:
        fault = f"character {error.pos}: not JSON ({error.msg}) at {choice.text[error.pos :][:24]!r}"
    except jsonschema.ValidationError as error:
        fault = f"breaks its schema: {error.message!r:.160}"
    verdict.judge(case, body, fault)
    return True


async def check_json(server: Server, verdict: Verdict, clients: int) -> None:
    """No answer to one request is valid for another, so a mask on the wrong row shows."""
    cases = {}
    for i in range(clients):
        flags = {f"flag{k}": {"type": "boolean"} for k in range(i % 3)}
        tag = {"type": "string", "enum": [f"{colour}-{i}" for colour in ("red", "jade", "grey")]}
        cases[f"schema {i}"] = constrained(server, {f"tag{i}": tag, **flags}, seed=i)
    alone = {}
    for case, (body, _) in list(cases.items())[:_NUM_ALSO_ALONE]:
        with verdict.trying("a JSON schema", body):
            await warm(server, body)
            alone[case] = await server.ask(body, stream=True)
    if not alone:
        return
    answers = await verdict.together(
        *((case, body, server.ask(body, stream=True)) for case, (body, _) in cases.items())
    )
    for (case, (body, schema)), answer in zip(cases.items(), answers, strict=True):
        if answer and _judge_json(verdict, case, body, schema, answer) and case in alone:
            verdict.judge(f"{case} against alone", body, difference(alone[case], answer))


def _stops(choice: Choice) -> Iterator[tuple[str, str]]:
    text = choice.text
    ends = list(accumulate(len(token) for token, _ in choice.tokens))
    if "".join(token for token, _ in choice.tokens) != text:
        ends = list(range(len(text)))
    # Servers differ on a stop string that holds part of a character, or that the text starts with.
    spans = [each for end in ends[:-1] if end > 2 and "\ufffd" not in (each := text[end - 2 : end + 3])]
    if spans := [each for each in spans if text.find(each) > 0]:
        yield "a stop string across tokens", spans[len(spans) // 2]
        yield "a stop string that almost comes", spans[len(spans) // 2] + _NEVER
    if text[-3:] and "\ufffd" not in text[-3:]:
        yield "a text that ends as a stop string begins", text[-3:] + _NEVER


async def check_stops(server: Server, verdict: Verdict, clients: int) -> None:
    body = server.body("prompt", STORY, **SAMPLED)
    with verdict.trying("with no stop string", body):
        await warm(server, body)
        plain = (await server.ask(body)).choices[0]
        if plain.reasoning or not (stops := list(_stops(plain))):
            verdict.note("the model gave no plain text to take a stop string from")
            return
        for case, stop in stops:
            text, found, _ = plain.text.partition(stop)
            finish = "stop" if found else plain.finish_reason
            stopped = {**body, "stop": [stop]}
            for stream in (False, True):
                with verdict.trying(name := f"{case}{', streamed' * stream}", stopped):
                    got = (await server.ask(stopped, stream)).choices[0]
                    wrong = f"finish_reason: {got.finish_reason!r} in place of {finish!r}"
                    fault = text_difference(text, got.text) or (
                        None if got.finish_reason == finish else wrong
                    )
                    verdict.judge(name, stopped, fault)


async def check_characters(server: Server, verdict: Verdict, clients: int) -> None:
    """A schema forces the characters. A server with no schemas has to be led to repeat them."""
    forced, schema = constrained(server, {"text": {"type": "string", "enum": [_RARE]}}, seed=1)
    for case, body in (("forced", forced), ("repeated", server.body("prompt", f"{_RARE} " * 4))):
        with verdict.trying(case, body):
            await warm(server, body)
            whole, streamed = await server.ask(body), await server.ask(body, stream=True)
            if any(character in whole.choices[0].text for character in _RARE + "\ufffd"):
                verdict.judge(f"{case} and streamed", body, difference(whole, streamed))
                if body is forced:
                    _judge_json(verdict, case, body, schema, whole)
    if not verdict.num_compared:
        verdict.note("the model wrote none of the characters")
