"""A program that meets one limit under a cap on memory and time, and prints what it was told."""

import asyncio
import itertools
import resource
import sys

from rho_fsm import Agent
from rho_fsm.errors import RhoError
from rho_fsm.providers import OpenAIChat

MEMORY_BYTES, CPU_SECONDS = 512 * 2**20, 20


async def nested() -> list:
    value = []
    for _ in range(100_000):
        value = [value]
    return value


async def run(agent):
    result = await agent.run("Go")
    print([entry.message.text for entry in result.entries if entry.type == "message"])


async def queue(agent):
    for number in itertools.count():
        agent.steer(f"Message {number}")


async def slow_reader(agent):
    told = []
    agent.subscribe(lambda session_id, event: told.append(event))
    stream, seen = agent.stream("Go"), None
    await anext(stream)
    while len(told) < 100 or seen != len(told):
        seen = len(told)
        await asyncio.sleep(0.5)
    print(f"held back at {seen} events")
    await stream.aclose()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    use, url, session = sys.argv[1:]
    try:
        agent = Agent("m", provider=OpenAIChat(base_url=url), tools=[nested], session=session)
        asyncio.run(globals()[use](agent))
    except RhoError as error:
        print(error)
    spent = resource.getrusage(resource.RUSAGE_SELF)
    print(f"({spent.ru_utime + spent.ru_stime:.1f} s of CPU, {spent.ru_maxrss // 1024} MiB)")
