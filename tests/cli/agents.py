"""Users' own agents, for `--agent`. Their model does what the prompt says."""

import json
from datetime import timedelta

from docs.examples import refunds
from rho_fsm import Agent, Policy, external_tool, rules, tool
from rho_fsm.messages import Usage
from rho_fsm.model import ProviderError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e"
SIGN = external_tool("sign", "Have it signed.", {"type": "object"})


def obedient(request):
    """`call NAME JSON` calls a tool. Anything else is repeated back."""
    last = request.messages[-1]
    word, _, rest = last.text.partition(" ")
    if last.role != "user":
        return f"Result: {last.text}"
    if word == "call":
        name, _, arguments = rest.partition(" ")
        return [call(name, **json.loads(arguments or "{}")), Usage(100, 10, cost=0.25)]
    if word == "slowly":
        return ["Thinking it over.", float(rest), " Finished."]
    if word == "hostile":
        return [f"{HOSTILE} &#x202e; [a](http://b/{HOSTILE})", call("noisy")]
    if word == "overload":
        return ["Half a", ProviderError("overloaded", kind="transient")]
    return f"You said **{last.text}** in message {len(request.messages)}."


@tool(needs_approval=True)
def write(amount: int) -> str:
    """It has the name of one of ours."""
    return f"wrote {amount}"


def noisy() -> str:
    """Prints."""
    print("a tool's print")
    return HOSTILE


def make(tools=None, **settings):
    clerk = Agent("m", provider=ScriptedProvider(default=obedient), tools=[write])
    ours = [write, noisy, SIGN, clerk.as_tool("clerk", "Ask the clerk.", nested=True)]
    settings.setdefault("policy", Policy(max_retries=1, retry_base=0))
    provider = ScriptedProvider(default=obedient)
    return Agent("m", provider=provider, tools=tools or ours, system="Be mine.", **settings)


def capped():
    return make(policy=Policy(max_tokens=50))


def typed():
    return make(output=list[int])


def stored():
    return make(session="own.jsonl")


class Remote(MemoryStore):
    remote = True


def remote():
    return make(session=Remote())


def asking():
    return make(rules=[rules.at_most(0, "noisy", otherwise="ask", name="Keep quiet")])


def asking_in_a_batch():
    script = [[call("write", amount=1), call("noisy"), call("write", amount=2)]]
    rule = rules.at_most(0, "noisy", otherwise="ask")
    return Agent("m", provider=ScriptedProvider(script), tools=[write, noisy], rules=[rule])


def asking_below():
    rule = rules.at_most(0, "write", otherwise="ask", name="Write nothing")
    clerk = Agent("m", provider=ScriptedProvider(default=obedient), tools=[write], rules=[rule])
    return make(tools=[clerk.as_tool("clerk", "Ask the clerk.", nested=True)])


def signed(expires=None):
    def over(most, role):
        ask = rules.ask(role, expires=expires)
        return rules.only_if(
            write, lambda amount: amount <= most, otherwise=ask, name=f"over {most}"
        )

    limit = rules.only_if(write, lambda amount: amount < 1000, name="under 1000")
    return make(rules=[over(10, "lead"), over(100, "finance"), limit])


def hurried():
    return signed(timedelta(seconds=0.5))


def delegating():
    clerk = Agent("m", provider=ScriptedProvider(default=obedient), tools=[noisy])
    return make(tools=[clerk.as_tool("clerk", "Ask.")], rules=[rules.never("noisy", name="Hush")])


def deciders(entries):
    return [e.data.get("by") for e in entries if getattr(e, "custom_type", "") == "rho.approval"]


def no_secrets(text):
    if "secret" in text:
        raise ValueError("it holds a secret")
    return text


def guarded():
    return make(check_input=no_secrets)


shop = refunds.make
NESTED = "call clerk " + json.dumps({"task": 'call write {"amount": 3}'})
