"""What a new branch of a session must not lose."""

from collections.abc import Iterator

from rho_fsm import core
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.formats import old_results, records
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.rules.rule import Rule


def last_action(tail: list[Entry], setup: core.Setup, is_edit: bool) -> int | None:
    """Return the index of the last reply whose calls a new branch must keep.

    One of them ran and may not simply be repeated, or a rule knows of it, or a person has denied
    it by name or said what became of it.
    """

    def is_ruled(name: str) -> bool:
        return any(_must_remember(rule, name, is_edit) for rule in setup.rules)

    def counts(name: str) -> bool:
        tool = setup.toolset.find(name)
        return is_ruled(name) or not (tool and (tool.read_only or tool.idempotent))

    names: dict[str, str] = {}
    places: dict[str, int] = {}
    kept, reply_at = [], 0
    for at, entry in enumerate(tail):
        match entry.message if isinstance(entry, MessageEntry) else records.record_in(entry):
            case AssistantMessage() as reply:
                names, reply_at = {call.id: call.name for call in reply.calls}, at
                places |= dict.fromkeys(names, at)
                if any(is_ruled(call.name) for call in reply.hosted_calls):
                    kept.append(at)
            case ToolResultMessage(name=name, is_error=False) if counts(name):
                kept.append(reply_at)
            case records.ToolStart(call_id) if counts(names.get(call_id, "")):
                kept.append(reply_at)
            case records.ChildStart() as start if not start.read_only or is_ruled(start.name):
                kept.append(reply_at)
            case records.Decided(approved=False, by=str()):
                kept.append(reply_at)
            case records.Resolved(call_id, tell=True) if _own_id(call_id) in places:
                kept.append(places[_own_id(call_id)])
    return max(kept, default=None)


def carried_over(dropped: list[Entry]) -> Iterator[Entry]:
    """Yield what the host said in the part that a new branch leaves behind.

    The notice of a resolution is not among it, since the core writes that again.
    """
    gone: set[str] = set()
    for entry in dropped:
        match (
            entry.message if isinstance(entry, MessageEntry) else records.record_in(entry) or entry
        ):
            case AssistantMessage() as reply:
                gone.update(call.id for call in reply.calls)
            case records.Resolved(call_id) if _own_id(call_id) not in gone:
                yield entry
            case records.Queued("notice") | records.Dequeued("notice") | records.Labelled():
                yield entry
            case NoticeEntry(custom_type="notice", text=text) if not old_results.is_reminder(text):
                yield entry


def _own_id(call_id: str) -> str:
    """For a sub-agent's call, the id of the call that runs the sub-agent."""
    return call_id.partition("/")[0]


def _must_remember(rule: Rule, name: str, is_edit: bool) -> bool:
    if any(fact.column(name) is not None for fact in rule.facts):
        return True
    if (column := rule.column(name)) is None:
        return False
    # An edit replaces all that followed the message. It may forget a call that only lets others
    # run, since the rule then allows less.
    return not (is_edit and rule.only_unlocks(column))
