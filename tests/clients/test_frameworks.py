"""Agent frameworks, unpatched, each through a streamed two-turn tool loop. Their imports are slow."""

import asyncio
import json

import pytest

from tests.support.scripted import ANSWER, FUNCTION, QUESTION
from tests.support.server import KEY, NAME

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No tracing, no telemetry, and no price list from another host."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")


@pytest.fixture
def weather(agent):
    """A tool that must be called once, and whose result must reach the second prompt."""
    cities = []

    def weather(city: str) -> str:
        """Today's weather."""
        cities.append(city)
        return "Not a drop"

    yield weather
    assert cities == ["Zürich"] and len(agent.prompts) == 2 and "Not a drop" in agent.prompts[1]


def test_the_agents_sdk_in_its_default_mode(agent, weather, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    from agents import Agent, Runner, function_tool

    async def run():
        result = Runner.run_streamed(Agent("a", model=NAME, tools=[function_tool(weather)]), QUESTION)
        raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return result.final_output, "".join(x.delta for x in raw if x.type == "response.output_text.delta")

    assert asyncio.run(run()) == (ANSWER, ANSWER)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_pydantic_ai(agent, weather, dialect):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if dialect == "messages":
        model = AnthropicModel(NAME, provider=AnthropicProvider(base_url=agent.url, api_key=KEY))
    else:
        kind = OpenAIChatModel if dialect == "chat" else OpenAIResponsesModel
        model = kind(NAME, provider=OpenAIProvider(base_url=f"{agent.url}/v1", api_key=KEY))

    async def run():
        async with Agent(model, tools=[weather]).run_stream(QUESTION) as result:
            return await result.get_output()

    assert asyncio.run(run()) == ANSWER


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(agent, weather, use_responses_api):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    def streamed(messages):
        first, *rest = chat.stream(messages)
        return sum(rest, first)

    offered = tool(weather)
    chat = ChatOpenAI(
        model=NAME, base_url=f"{agent.url}/v1", api_key=KEY, use_responses_api=use_responses_api
    )
    chat = chat.bind_tools([offered])
    said = streamed([("user", QUESTION)])
    assert streamed([("user", QUESTION), said, offered.invoke(said.tool_calls[0])]).text == ANSWER


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", ""), ("ollama_chat", "")])
def test_litellm(agent, weather, provider, path):
    import litellm

    def streamed(messages):
        tools = [{"type": "function", "function": FUNCTION}]
        chunks = litellm.completion(
            f"{provider}/{NAME}", messages, tools=tools, stream=True, api_base=agent.url + path, api_key=KEY
        )
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    asked = {"role": "user", "content": QUESTION}
    said = streamed([asked])
    [made] = said.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": made.id,
        "content": weather(**json.loads(made.function.arguments)),
    }
    assert streamed([asked, said, result]).content == ANSWER
