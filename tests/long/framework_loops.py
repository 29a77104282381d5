"""One tool loop in an agent framework, as its own manual writes it. real_clients.py runs this.

Usage: python framework_loops.py CLIENT URL. Prints the final answer.
"""

import json
import sys

MODEL, KEY = "base", "none"
SYSTEM = "You add numbers with the tool, one call at a time, and then report. " * 8
QUESTION = "Count up from 1000."
STOCK = {"bolt": 417, "hammer": 52, "ladder": 9, "rope": 130, "bucket": 76}
TOO_LONG = "1" * 70_000


def add(start: int, amount: int, note: str = "") -> str:
    """Adds two numbers."""
    return str(start + amount)


def overflows(kind, ask):
    try:
        ask(TOO_LONG)
    except kind:
        return
    sys.exit(f"an over-long prompt did not raise {kind.__name__}")


def langchain(url, api):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    if api == "messages":
        model = ChatAnthropic(model=MODEL, base_url=url, api_key=KEY, max_tokens=1000)
    else:
        model = ChatOpenAI(
            model=MODEL, base_url=f"{url}/v1", api_key=KEY, use_responses_api=api == "responses"
        )
    overflows(ContextOverflowError, model.invoke)
    agent = create_agent(model, [add], system_prompt=SYSTEM)
    return agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text


def litellm(url, api):
    import litellm

    provider, base = ("anthropic", url) if api == "messages" else ("openai", f"{url}/v1")
    where = {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": KEY}
    overflows(
        litellm.ContextWindowExceededError,
        lambda text: litellm.completion(messages=[{"role": "user", "content": text}], **where),
    )
    kinds = {"start": "integer", "amount": "integer", "note": "string"}
    schema = {"type": "object", "properties": {name: {"type": t} for name, t in kinds.items()}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    while True:
        chunks = list(litellm.completion(messages=messages, tools=tools, stream=True, **where))
        messages.append(reply := litellm.stream_chunk_builder(chunks).choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def pydantic_ai(url, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    return Agent(model, instructions=SYSTEM, tools=[add]).run_sync(QUESTION).output


def openai_agents(url, api):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    model = kind(MODEL, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY))
    agent = agents.Agent(
        "adder", instructions=SYSTEM, model=model, tools=[agents.function_tool(add)]
    )
    return agents.Runner.run_sync(agent, QUESTION, max_turns=12).final_output


def real_model(url, _):
    """Five questions in one LangChain conversation, each answered by a call and then in words."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def stock(item: str) -> str:
        """Gives how many of an item are in the warehouse."""
        return str(STOCK.get(item.lower().rstrip("s"), 0))

    model = ChatOpenAI(
        model=MODEL, base_url=f"{url}/v1", api_key=KEY, temperature=0, max_tokens=400
    )
    agent = create_agent(model, [stock])  # a system prompt would replace Granite's own, on calls
    messages = []
    for item, number in STOCK.items():
        question = ("user", f"How many {item}s are in the warehouse?")
        messages = agent.invoke({"messages": [*messages, question]})["messages"]
        result, answer = messages[-2:]
        if result.type != "tool" or str(number) not in answer.text:
            sys.exit(f"{item}s were not looked up and reported: {messages[-3:]}")
    return answer.text


if __name__ == "__main__":
    framework, api = sys.argv[1].split("/")
    print(globals()[framework](sys.argv[2], api))
