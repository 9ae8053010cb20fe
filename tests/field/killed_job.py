"""A program that starts a job again and again, and kills it while it works.

Each attempt is a fork, which saves a hundred imports. It prints every attempt's events as JSON.
"""

import asyncio
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from rho_fsm import Agent, ToolContext, to_json
from rho_fsm.providers import OpenAIChat
from rho_fsm.sessions import FileStore
from rho_fsm.testing import monitored

TURNS, KILLS = 40, 100


def attempt(folder, url, pipe, last):
    def work(context: ToolContext) -> str:
        with open(folder / "ran", "a") as ran:
            ran.write(f"{context.call_id}\n")
        time.sleep(random.uniform(0, 0.015))
        return "worked"

    provider = OpenAIChat(base_url=url, extra_body={"last_attempt": last})
    agent = Agent("m", provider=provider, tools=[work], session=folder / "chat.jsonl")
    agent.subscribe(lambda _, event: os.write(pipe, json.dumps(to_json(event)).encode() + b"\n"))
    with monitored(agent):
        asyncio.run(agent.resume() if agent.entries else agent.run("Go"))


def turns_done(folder):
    entries = FileStore(folder / "chat.jsonl").load()
    return sum(entry.type == "message" and entry.message.role == "assistant" for entry in entries)


def main(folder, url):
    chance = random.Random(4)
    for kills in range(KILLS + 1):
        # Kills come sooner while the job is ahead, so that they spread over the whole of it.
        ahead = turns_done(folder) > kills * (TURNS - 2) / KILLS
        reading, writing = os.pipe()
        if not (child := os.fork()):
            attempt(folder, url, writing, last=kills == KILLS)
            os._exit(0)
        os.close(writing)
        with open(reading) as pipe:
            lines = []
            if kills < KILLS:
                lines = [pipe.readline() for _ in range(chance.randint(1, 3 if ahead else 30))]
                time.sleep(chance.uniform(0, 0.004))
                os.kill(child, signal.SIGKILL)
            events = [json.loads(line) for line in [*lines, *pipe]]
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps({"status": status, "events": events}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
