"""Driving the stepper yourself: no asyncio, no Agent, and functions for a model and a tool."""

from rho_fsm import ToolOutput, core
from rho_fsm.core import (
    LATEST_REVISION,
    ModelInfo,
    Setup,
    State,
    ToolInfo,
    Toolset,
    effects,
    inputs,
)
from rho_fsm.entries import Entry
from rho_fsm.messages import Message, Text, ToolCall
from rho_fsm.model import Reply
from rho_fsm.stepper import Open, Start, Stepper, Tell, Write


def model(messages: tuple[Message, ...]) -> Reply:
    if messages[-1].role == "user":
        return Reply((ToolCall("call_1", "add", {"a": 2, "b": 3}),))
    return Reply((Text(f"It is {messages[-1].text}."),))


def carry_out(effect: effects.Effect, log: list[Entry]) -> inputs.Input:
    match effect:
        case effects.CallModel():
            messages = core.build_messages(log, effect.model, effect.prompt_hash, effect.without)
            return inputs.ModelReplied(effect.id, model(messages))
        case effects.Summarize():
            request = core.build_summary_request(log, effect)
            return inputs.ModelReplied(effect.id, model(request.messages))
        case effects.CheckCall():
            return inputs.CallChecked(effect.id, refusal=None)
        case effects.RunTool(call=call):
            return inputs.ToolFinished(effect.id, ToolOutput(str(sum(call.arguments.values()))))
        case _:  # A timer. A real driver sleeps for `effect.seconds` first.
            return inputs.TimerFired(effect.id)


def run(prompt: str) -> list[Entry]:
    setup = Setup(ModelInfo("toy", "toy"), toolset=Toolset((ToolInfo("add"),)))
    stepper = Stepper(State(setup, revision=LATEST_REVISION))
    log: list[Entry] = []
    stepper.post(inputs.Prompt(prompt))
    while (action := stepper.next()) is not None:
        match action:
            case Open():
                stepper.opened(None)  # Nobody else writes to this log, so it has not changed.
            case Write(entries):
                log += entries
                stepper.stored()
            case Tell(step=step):
                for event in step.events:
                    print(event.type)
            case Start(effect):
                stepper.post(carry_out(effect, log))
    return log


if __name__ == "__main__":
    print(run("What is 2 + 3?")[-1])
