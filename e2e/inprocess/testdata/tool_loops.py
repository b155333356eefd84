"""Runs one library's tool loop against Baton, plain and streamed. Usage: tool_loops.py LIBRARY URL"""

import asyncio
import os
import sys

QUESTION = "What is the weather in Paris?"


def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"sunny in {city}"


async def with_openai():
    import json

    import openai

    client = openai.OpenAI(_strict_response_validation=True)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "name": "get_weather", "parameters": schema}]

    def streamed(**request):
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    for create in client.responses.create, streamed:
        items = [{"role": "user", "content": QUESTION}]
        items += create(model="tiny", input=items, tools=tools).output
        result = get_weather(**json.loads(items[-1].arguments))
        items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": result})
        yield create(model="tiny", input=items, tools=tools).output_text


async def with_agents():
    import agents

    # The library would otherwise upload its traces to OpenAI.
    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="weather", model="tiny", tools=[agents.function_tool(get_weather)])
    yield (await agents.Runner.run(agent, QUESTION)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    yield run.final_output


async def with_pydantic():
    import pydantic_ai

    agent = pydantic_ai.Agent("openai:tiny", tools=[get_weather])
    yield (await agent.run(QUESTION)).output

    async def read(_, events):
        async for _ in events:
            pass

    yield (await agent.run(QUESTION, event_stream_handler=read)).output


async def with_anthropic():
    import anthropic

    client = anthropic.Anthropic(_strict_response_validation=True)
    for stream in False, True:
        runner = client.beta.messages.tool_runner(
            model="tiny",
            max_tokens=500,
            tools=[anthropic.beta_tool(get_weather)],
            messages=[{"role": "user", "content": QUESTION}],
            stream=stream,
        )
        yield runner.until_done().content[-1].text


async def main():
    library, url = sys.argv[1:]
    os.environ.update(OPENAI_BASE_URL=url + "/v1", OPENAI_API_KEY="made-up", ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="made-up")
    async for answer in globals()["with_" + library]():
        print("answer:", answer)


asyncio.run(main())
