"""A provider is any object with a `stream` method. This one's model shouts back.

Yield deltas as they come, then one `Reply`. On failure raise `ProviderError` with its kind, and
do not retry: the core does, and it also watches for a stalled stream.
"""

from collections.abc import AsyncIterator

from rho_fsm import Agent
from rho_fsm.messages import Text, Usage
from rho_fsm.providers import Delta, ProviderError, Reply, Request


class Shouter:
    name = "shouter"  # Stored with each reply.

    async def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        # `request` also has `model`, `system`, `tools`, `effort` and `max_output_tokens`.
        heard = sum(len(message.text.split()) for message in request.messages)
        if heard > 1000:
            raise ProviderError("more than 1,000 words", "overflow")  # Or transient, quota, fatal.
        words = [f"{word.upper()}! " for word in request.messages[-1].text.split()]
        for word in words:
            yield Delta("text", word)
        # To call a tool, add ToolCall(id, name, arguments) to the content.
        yield Reply((Text("".join(words)),), Usage(input=heard, output=len(words)))


if __name__ == "__main__":
    print(Agent("loud", provider=Shouter()).run_sync("hello there").text)
