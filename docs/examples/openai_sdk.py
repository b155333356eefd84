"""Streams text, parses structured output and gets a tool call with OpenAI's SDK (pip install openai)."""

import os

import openai
from pydantic import BaseModel


class Place(BaseModel):
    city: str


def main() -> None:
    client = openai.OpenAI(
        base_url=f"http://{os.environ.get('BATON_HTTP', '127.0.0.1:8000')}/v1",
        api_key=os.environ.get("BATON_API_KEY", "none"),
    )
    model = client.models.list().data[0].id

    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "What is the capital of Japan?"}],
        temperature=0,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()

    parsed = client.chat.completions.parse(
        model=model,
        messages=[{"role": "user", "content": "I live in Tokyo. Write my city as JSON."}],
        temperature=0,
        response_format=Place,
    )
    print(repr(parsed.choices[0].message.parsed))

    called = client.chat.completions.parse(
        model=model,
        messages=[{"role": "user", "content": "What is the weather in Paris?"}],
        temperature=0,
        tools=[openai.pydantic_function_tool(Place, name="get_weather")],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
    )
    for call in called.choices[0].message.tool_calls or []:
        print(call.function.name, repr(call.function.parsed_arguments))


if __name__ == "__main__":
    main()
