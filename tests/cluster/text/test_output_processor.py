import itertools

import pytest

from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import TextOptions, join
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import TokenRecord


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_choice_shows_anothers_prompt_scores_whichever_chunks_come_first(api, max_tokens):
    prompt = (40, 41, 42)
    last = None if max_tokens else "length"
    scores = (TokenRecord(41, -1.0), TokenRecord(42, -2.0, finish=last))
    first = Choice(prompt, SamplingParams(max_tokens, prompt_logprobs=0))
    request = EngineRequest("r", (first, Choice(prompt, SamplingParams(max_tokens), 1, scored_by=0)))
    logs = [
        [*scores, TokenRecord(50, finish="length")][: 2 + max_tokens],
        [TokenRecord(60, finish="length")][:max_tokens],
    ]

    for order in set(itertools.permutations(choice for choice, log in enumerate(logs) for _ in log)):
        reply = OutputProcessor(request, api.model.vocabulary, TextOptions())
        sent = [0, 0]
        events = reply.start()
        for choice in order:
            events += reply.feed(Chunk("r", 0, choice, sent[choice], (logs[choice][sent[choice]],)))
            sent[choice] += 1
        joined = [join(event for event in events if event.choice == choice) for choice in (0, 1)]
        assert [(each.prompt, each.finish_reason) for each in joined] == [(scores, "length")] * 2
        assert [[token.record.token_id for token in each.tokens] for each in joined] == [
            [50][:max_tokens],
            [60][:max_tokens],
        ]
        assert not reply.open_choices
