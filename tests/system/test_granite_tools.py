"""A real model's round trip with a tool, through the clients that people use."""

import asyncio
import json

import agents
import httpx
import openai
import pytest

from tests.support import checkpoints
from tests.support.client import user
from tests.support.dialects import tools
from tests.support.grammars import closed
from tests.support.on_ray import App

pytestmark = pytest.mark.long
QUESTION = "What is the weather in Boston right now?"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": closed(city={"type": "string"}),
}
REPORT = '{"sky": "sunny", "celsius": 23}'
_PINNED = {"template_date": "2030-01-02"}


@pytest.fixture(scope="module")
def url(cluster):
    with App(cluster, "granite", checkpoints.GRANITE, max_model_len=2048) as app:
        yield f"{app.url}/v1"


def test_through_the_openai_client(url):
    client = openai.OpenAI(base_url=url, api_key="unused", http_client=httpx.Client(trust_env=False))
    given = {"model": "tiny", "temperature": 0, "extra_body": _PINNED}
    messages = user(QUESTION)
    with client.chat.completions.stream(
        messages=messages, tools=tools(WEATHER, strict=True), **given
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", {"city": "Boston"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    answer = (
        client.chat.completions.create(messages=messages, tools=tools(WEATHER), **given)
        .choices[0]
        .message.content
    )
    assert "23" in answer

    first = client.responses.create(input=QUESTION, tools=tools(WEATHER, flat=True), **given)
    (item,) = first.output
    assert (item.name, json.loads(item.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": item.call_id, "output": REPORT}
    second = client.responses.create(
        input=[result], previous_response_id=first.id, tools=tools(WEATHER, flat=True), **given
    )
    assert second.output_text == answer


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streamed", [False, True])
def test_through_openai_agents(url, kind, streamed):
    agents.set_tracing_disabled(True)  # Or it would send each run to OpenAI.
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return REPORT

    async def run():
        client = openai.AsyncOpenAI(
            base_url=url, api_key="unused", http_client=httpx.AsyncClient(trust_env=False)
        )
        settings = agents.ModelSettings(temperature=0, extra_body=_PINNED)
        agent = agents.Agent(
            "Forecaster", tools=[get_weather], model=kind("tiny", client), model_settings=settings
        )
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    assert "23" in asyncio.run(run()).final_output
    assert asked == ["Boston"]
