"""Drives the core by hand, under the monitor, and spells its events for comparison."""

from rho_fsm import core
from rho_fsm.answers import Decision
from rho_fsm.core import Failure, ModelInfo, Setup, State, ToolInfo, Toolset, effects, inputs
from rho_fsm.messages import NO_USAGE, Text, ToolCall, ToolOutput
from rho_fsm.model import Reply
from rho_fsm.policy import Policy, Price
from rho_fsm.verify.monitor._monitor import Monitor

DOLLAR_A_TOKEN = Price(0, 1e6)
TOOLS = (
    ToolInfo("read"),
    ToolInfo("fetch", idempotent=True),
    ToolInfo("edit", exclusive=True),
    ToolInfo("delete", needs_approval=True),
)


def model(name):
    return ModelInfo(name, name, "vendor", "api", DOLLAR_A_TOKEN)


def resume(**approvals):
    return inputs.Resume(tuple(Decision(*each) for each in approvals.items()))


def spell(event):
    match event.type:
        case "message_start" | "message_end":
            role = event.entry.message.role if event.entry.type == "message" else "notice"
            return f"{event.type} {role}"
        case "compaction_start" | "agent_end":
            return f"{event.type} {event.reason}"
        case "compaction_skipped":
            return f"{event.type} {event.cause}"
    return f"{event.type} {getattr(event, 'id', '')}".strip()


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


class Rig:
    def __init__(self, log=(), prompt_tokens=0, output_tool=None, **policy):
        policy = Policy(**policy)
        spare = policy.fallback_model and model(policy.fallback_model)
        small = policy.compaction_model and model(policy.compaction_model)
        toolset = Toolset(TOOLS, prompt_tokens=prompt_tokens)
        setup = Setup(model("main"), policy, toolset, None, spare, small, output_tool)
        self.state = State(setup, core.outline_of(log))
        self.monitor = Monitor.of(setup, log)
        self.events, self.effects = [], []
        self.refuse_next_write = False

    @property
    def log(self):
        return list(self.monitor.log)

    @property
    def messages(self):
        return [(e.message.role, e.message.text) for e in self.log if e.type == "message"]

    @property
    def waiting(self):
        return [effect for effect in self.effects if effect.id in core.awaited(self.state)]

    @property
    def running(self):
        return [effect.call.id for effect in self.waiting if isinstance(effect, effects.RunTool)]

    def told(self):
        """The events since this was last called."""
        events, self.events = self.events, []
        return [spell(event) for event in events]

    def last(self, kind):
        return next(event for event in reversed(self.events) if event.type == kind)

    def give(self, input):
        step = core.step(self.state, input)
        if step.entries and self.refuse_next_write:
            self.refuse_next_write, input = False, inputs.StoreFailed(input, "disk full")
            step = core.step(self.state, input)
        self.monitor.see(input, step)
        self.state = step.state
        self.events += step.events
        self.effects += step.effects
        for effect in step.effects:
            if isinstance(effect, effects.CheckCall):
                self.give(inputs.CallChecked(effect.id))
            elif isinstance(effect, effects.NextTurn):
                self.give(inputs.TimerFired(effect.id))
        return self

    def prompt(self, text="hi"):
        return self.give(inputs.Prompt(text))

    def stream(self, text, kind="text"):
        return self.give(inputs.ModelDelta(self.waiting[0].id, kind, text))

    def reply(self, text="", usage=NO_USAGE, truncated=False, **calls):
        """Keyword arguments are calls: `a="read"` calls the tool `read` with the id `a`."""
        content = [Text(text), *(ToolCall(call_id, name) for call_id, name in calls.items())]
        return self.give(inputs.ModelReplied(self.waiting[0].id, Reply(content, usage, truncated)))

    def fail(self, kind, usage=NO_USAGE, **more):
        return self.give(inputs.ModelFailed(self.waiting[0].id, Failure(kind, kind, **more), usage))

    def fire(self):
        return self.give(inputs.TimerFired(self.waiting[-1].id))

    def finish(self, call_id, text="ok", **more):
        runs = (effect for effect in self.waiting if isinstance(effect, effects.RunTool))
        effect = next(effect for effect in runs if effect.call.id == call_id)
        return self.give(inputs.ToolFinished(effect.id, ToolOutput(text, **more), 5))

    def crash(self):
        self.state = State(self.state.setup, core.outline_of(self.log))
        self.monitor = self.monitor.after_crash()
        self.events, self.effects = [], []
        return self

    def with_history(self, turns=2, size=400):
        for _ in range(turns):
            self.prompt("q" * size).reply("a" * size)
        self.told()
        return self
