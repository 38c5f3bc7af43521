"""The newer formats of calls, and Responses' own kinds of tool, under load, preemption and failover."""

import pytest

from tests.support.call_formats import FAMILY_DIALECTS
from tests.support.dialects import DIAL, said_in, tools
from tests.support.in_process import HoppingSource, InProcess
from tests.system import matrix

PAD = {
    "type": "custom",
    "name": "pad",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /[a"]{1,3}/ "\\n")~1..2'},
}
AGENT = {
    **matrix.REQUESTS["response"],
    "tools": [{"type": "namespace", "name": "a", "tools": [PAD, *tools(DIAL, flat=True)]}, {"type": "mcp"}],
    "tool_choice": {"type": "custom", "name": "pad"},
    "text": {"verbosity": "low"},
    "max_output_tokens": 200,
}


@pytest.mark.parametrize(
    "dialect", [pytest.param(each, marks=[pytest.mark.long] * (each != "gemma4")) for each in FAMILY_DIALECTS]
)
def test_every_format_joins_the_matrix(checkpoint, dialect):
    tokenizer, parsers = FAMILY_DIALECTS[dialect]
    model = checkpoint("llama", tokenizer)
    common = {"max_model_len": 1024, **parsers}
    plain = InProcess(model, **common, **matrix.PLAIN)
    likely = {"logit_bias": dict.fromkeys(plain.model.parsers.markers.values(), 4)}
    bodies = [body | likely for body in (*matrix.PARSED_REQUESTS[1:3], AGENT)]
    replies = [plain.ask(body) for body in bodies]
    assert any(said_in(replies[0], index)[2] for index in range(3))
    assert replies[-1]["output"][-1]["input"].endswith("\n")
    expected = list(map(matrix.essence, replies))

    tight = InProcess(model, **common, num_gpu_blocks_override=66, max_num_batched_tokens=61)
    for stream in (True, False):
        crowded = tight.ask_together([*bodies, *matrix.CROWD], stream)
        assert list(map(matrix.essence, crowded[: len(bodies)])) == expected
    assert tight.num_preemptions()
    hopping = InProcess(model, HoppingSource(model, max_model_len=1024), **common)
    assert list(map(matrix.essence, hopping.ask_together(bodies, True))) == expected
    assert hopping.source.num_hops
