"""Driving the pure core yourself: no asyncio, no Agent, and functions for a model and a tool."""

from collections import deque

from rho_fsm import ToolOutput, core
from rho_fsm.core import ModelInfo, Setup, State, ToolInfo, Toolset, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.messages import Message, Text, ToolCall
from rho_fsm.model import Reply


def model(messages: tuple[Message, ...]) -> Reply:
    if messages[-1].role == "user":
        return Reply((ToolCall("call_1", "add", {"a": 2, "b": 3}),))
    return Reply((Text(f"It is {messages[-1].text}."),))


def carry_out(effect: effects.Effect, log: list[Entry]) -> inputs.Input:
    match effect:
        case effects.CallModel():
            messages = core.build_messages(log, effect.model, effect.prompt_hash)
            return inputs.ModelReplied(effect.id, model(messages))
        case effects.Summarize():
            request = core.build_summary_request(log, effect)
            return inputs.ModelReplied(effect.id, model(request.messages))
        case effects.CheckCall():
            return inputs.CallChecked(effect.id, refusal=None)
        case effects.RunTool(call=call):
            return inputs.ToolFinished(effect.id, ToolOutput(str(sum(call.arguments.values()))))
        case effects.Wait() | effects.StopTools():  # A real driver sleeps `effect.seconds` first.
            return inputs.TimerFired(effect.id)


def run(prompt: str) -> list[Entry]:
    state = State(Setup(ModelInfo("toy", "toy"), toolset=Toolset((ToolInfo("add"),))))
    log: list[Entry] = []
    inbox: deque[inputs.Input] = deque([inputs.Prompt(prompt)])
    while inbox:
        state, entries, events, wanted = core.step(state, inbox.popleft())
        log += entries  # First store,
        for event in events:  # then tell,
            print(event.type)
        for effect in wanted:  # then act.
            allowed = core.may_start(state, effect)
            inbox.append(carry_out(effect, log) if allowed else inputs.NotStarted(effect.id))
    return log


if __name__ == "__main__":
    print(run("What is 2 + 3?")[-1])
