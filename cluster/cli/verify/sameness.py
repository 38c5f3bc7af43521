"""The checks that send one request in two circumstances."""

import uuid

from seriatim.cluster.cli.verify.answer import Answer, choice_difference, difference
from seriatim.cluster.cli.verify.cases import SAMPLED, STORY, long_size, passage, plain_cases, warm
from seriatim.cluster.cli.verify.server import Server
from seriatim.cluster.cli.verify.verdict import Verdict

_NUM_CHOICES = 4


async def check_cache(server: Server, verdict: Verdict, clients: int) -> None:
    for case, route, fields in (("greedy", "messages", {}), ("sampled", "prompt", SAMPLED)):
        # No cache can hold a prompt that starts so.
        body = server.body(route, f"{uuid.uuid4().hex[:12]}. {passage(1, long_size(server))}", **fields)
        with verdict.trying(case, body):
            cold = await server.ask(body)
            hits = 0
            for _ in range(2):  # Behind a router, the second may reach another replica.
                verdict.judge(case, body, difference(cold, again := await server.ask(body)))
                hits += (again.cached_tokens or 0) > (cold.cached_tokens or 0)
            if not hits:
                verdict.note("the server reported no cache hit")


async def check_load(server: Server, verdict: Verdict, clients: int) -> None:
    """Each case runs whole or streamed as it did alone, among neighbours of other lengths."""
    cases = plain_cases(server)
    alone = dict[str, Answer]()
    streamed = {case: index % 2 == 0 for index, case in enumerate(cases)}
    for case, body in cases.items():
        with verdict.trying(case, body):
            await warm(server, body)
            alone[case] = await server.ask(body, streamed[case])
    can_stream = any(streamed[case] for case in alone)
    for turn in range(2):
        others = [
            server.body("prompt", passage(f"{turn} {i}", i * 37 % 120), **SAMPLED, max_tokens=8 + i * 7 % 32)
            for i in range(clients)
        ]
        beside = [("a neighbour", body, server.ask(body, can_stream)) for body in others]
        own = [(case, cases[case], server.ask(cases[case], streamed[case])) for case in alone]
        ahead = clients // (turn + 1)  # They come last, and then in the middle.
        answers = await verdict.together(*beside[:ahead], *own, *beside[ahead:])
        if not any(answers[:ahead] + answers[ahead + len(own) :]):
            verdict.note("no neighbour was answered, so there was no load")
            continue
        for case, answer in zip(alone, answers[ahead:], strict=False):
            if answer:
                verdict.judge(case, cases[case], difference(alone[case], answer))


async def check_streams(server: Server, verdict: Verdict, clients: int) -> None:
    for case, body in plain_cases(server).items():
        with verdict.trying(case, body):
            await warm(server, body)
            verdict.judge(case, body, difference(await server.ask(body), await server.ask(body, stream=True)))


def _are_alike(answer: Answer) -> bool:
    return len({(each.reasoning, each.text) for each in answer.choices.values()}) == 1


async def check_choices(server: Server, verdict: Verdict, clients: int) -> None:
    body = server.body("messages", STORY, **SAMPLED, n=_NUM_CHOICES)
    with verdict.trying("sampled", body):
        await warm(server, body)
        whole = await server.ask(body)
        # A sure model, such as one that first restates the question, needs more room to differ.
        freer = body | {"temperature": 1.5, "top_p": 1, "max_tokens": min(256, server.context // 2)}
        is_one = _are_alike(whole) and _are_alike(await server.ask(freer))
        verdict.judge("sampled", body, f"all {_NUM_CHOICES} choices are the same" if is_one else None)
        verdict.judge("sampled again", body, difference(whole, await server.ask(body)))
        verdict.judge("sampled and streamed", body, difference(whole, await server.ask(body, stream=True)))
    body = server.body("messages", STORY, n=_NUM_CHOICES)
    with verdict.trying("greedy", body):
        several, one = await server.ask(body), await server.ask({**body, "n": 1})
        for index, choice in sorted(several.choices.items()):
            verdict.judge(
                f"greedy choice {index} against n = 1", body, choice_difference(one.choices[0], choice)
            )
