"""Responses' `truncation: "auto"`: a conversation that is too long loses its oldest turns."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import Dialogue, render
from seriatim.cluster.api.inputs.sampling import Budget
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.text.messages import Turn

_INSTRUCTING = ("system", "developer")


def _without_turns_before(turns: Sequence[Turn], cut: int, last_question: int) -> list[Turn]:
    return [
        turn
        for index, turn in enumerate(turns)
        if index >= cut or index == last_question or turn.role in _INSTRUCTING
    ]


def truncated(
    model: ServedModel, dialogue: Dialogue, context: RequestContext, budget: Budget
) -> tuple[Dialogue, int | None]:
    """What is left, and how many of its last tokens to keep if even that is too long.

    Instructions and the user's last message stay. Earlier exchanges go whole, and then the rounds of calls
    since that message, so no result is left without its call.
    """

    def fits(turns: Sequence[Turn], room: int) -> bool:
        try:
            return len(render(model, replace(dialogue, turns=turns), context)[0].ids) <= room
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    turns = dialogue.turns
    limit = model.max_model_len
    if fits(turns, limit - budget.required) or budget.required >= limit:
        return dialogue, None
    room = limit - max(budget.required, min(budget.tokens or limit, limit // 4))
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    cuts = [
        index
        for index, turn in enumerate(turns)
        if turn.role == "user" or (turn.role == "assistant" and index > last_question)
    ]
    if not cuts:
        return dialogue, room
    first = bisect_left(
        cuts, True, key=lambda cut: fits(_without_turns_before(turns, cut, last_question), room)
    )
    left = _without_turns_before(turns, cuts[min(first, len(cuts) - 1)], last_question)
    shortest = replace(dialogue, turns=left)
    return shortest, None if first < len(cuts) or fits(left, limit - budget.required) else room
