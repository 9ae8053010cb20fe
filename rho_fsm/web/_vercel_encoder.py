"""Encodes the changes to a conversation as chunks of the AI SDK's UI message stream."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, TypeAlias, cast

from rho_fsm.errors import ConfigError
from rho_fsm.events import EndReason, Event
from rho_fsm.web._errors import RUN_FAILURES
from rho_fsm.web._items import TEXT_KINDS, Call, Encoder, Json, Prompt, Reply, TextKind
from rho_fsm.web._transcript import Transcript

SdkVersion: TypeAlias = Literal[6, 7]

_PARTS = {"text": "text", "thinking": "reasoning"}
# The states of a call's part: shown, also sent to the page's own tool, or needing no more chunks.
_SHOWN, _SENT, _ENDED = "shown", "sent", "ended"


def to_vercel(events: Iterable[Event], *, sdk_version: SdkVersion = 7) -> list[Json]:
    """Translate one session's events, from any number of runs, into UI message chunks.

    Version 6 of the SDK cannot retract text, so it is sent each reply only when that is complete.
    """
    transcript = Transcript()
    transcript.encoder = VercelEncoder(transcript, checked_version(sdk_version))
    return transcript.translate(events)


def checked_version(sdk_version: SdkVersion) -> SdkVersion:
    if sdk_version not in (6, 7):
        raise ConfigError(f"sdk_version is 6 or 7, the major version of `ai`, not {sdk_version!r}")
    return sdk_version


class VercelEncoder(Encoder):
    """Encodes a response as one message on the page, with a step for each reply.

    `_step` is "none" before the first step, "filling" while a reply streams, "empty" after a reset,
    and "full" from the reply's end until the next step. `_parts` has the state of each call in the
    message.

    The SDK posts a person's answers only if no other call of the last step is unfinished. So a call
    is not shown until it starts or waits, and a sub-agent's calls go in a step after their
    parent's.
    """

    def __init__(
        self, transcript: Transcript, sdk_version: SdkVersion, message_id: str | None = None
    ) -> None:
        super().__init__()
        self._message_id = message_id
        self._transcript, self._streams = transcript, sdk_version >= 7
        self._step: Literal["none", "empty", "filling", "full"] = "none"
        self._open: dict[str, str] = {}  # The type of each open part, by its id.
        self._parts: dict[str, str] = {}
        self._started_in_step: set[Call] = set()

    def catch_up(self, parts: Mapping[str, Json], texts: Sequence[Any]) -> None:
        """Send the parts of the answer to the latest prompt that the page's message lacks.

        `parts` holds the tool parts that the message has, by call id, and `texts` holds its texts.
        """
        self._parts = {call_id: _state_of(part) for call_id, part in parts.items()}
        latest = takewhile(lambda item: isinstance(item, Reply), reversed(self._transcript.items))
        replies = cast(list[Reply], list(latest)[::-1])
        known = [at for at, r in enumerate(replies) if any(call.id in parts for call in r.calls)]
        for at, reply in enumerate(replies):
            if at > max(known, default=-1) and reply.joined("text") not in texts:
                self._send_whole(reply)
            self._show_calls(reply)

    def lines_restored(self, replies: list[Reply]) -> None:
        for reply in replies:
            self._send_whole(reply)
            self._show_calls(reply)

    def show_result(self, result: Any) -> None:
        if result is not None:
            self._send("data-result", id="result", data=result)

    def leave_out(self, calls: Iterable[Call]) -> None:
        """Send nothing for these calls. They are in an earlier message, which cannot be changed."""
        self._parts |= {call.id: _ENDED for call in calls}

    def run_started(self) -> None:
        self._send("start", **({"messageId": self._message_id} if self._message_id else {}))

    def prompted(self, prompt: Prompt, opens_run: bool) -> None:
        if not opens_run:
            self._send("data-user-message", id=prompt.id, data={"text": prompt.text})

    def text_added(self, reply: Reply, kind: TextKind, delta: str) -> None:
        if self._streams and reply.caller is None:
            self._add_text(reply, kind, delta)

    def arguments_added(self, call: Call, delta: str) -> None:
        if self._streams and call.reply.caller is None:
            self._fill_step()
            if len(call.pieces) == 1:
                self._send("tool-input-start", **_names(call), providerExecuted=True)
            self._send("tool-input-delta", toolCallId=call.id, inputTextDelta=delta)

    def reply_ended(self, reply: Reply) -> None:
        if self._streams and reply.caller is None:
            self._end_step(reply)
        else:
            self._send_whole(reply)

    def reply_discarded(self, reply: Reply) -> None:
        if self._step == "filling" and reply.caller is None:
            self._close_parts()
            self._send("reset-step")
            self._step = "empty"

    def call_waits(self, call: Call) -> None:
        if call.needs == "approval":
            # A page that missed an edit must not be asked beside the old arguments.
            if self._parts.get(call.id, _ENDED) == _ENDED or call.request_id != call.call_id:
                self._show(call)
            ids = {"approvalId": call.request_id, "toolCallId": call.id}
            if "rules" in call.terms:
                data = {**ids, "message": call.question, **call.terms}
                self._send("data-approval", id=call.id, data=data)
            self._send("tool-approval-request", **ids)
        elif self._parts.get(call.id) != _SENT:
            # The page's `onToolCall` gets the call only now, after the rules and any approval.
            self._show(call, for_the_page=True)

    def call_edited(self, call: Call) -> None:
        if self._parts.get(call.id, _ENDED) != _ENDED:
            self._show(call)

    def call_started(self, call: Call) -> None:
        if call.id not in self._parts:
            self._show(call)
        self._started_in_step.add(call)

    def call_progressed(self, call: Call, progress: Any) -> None:
        data = {"toolCallId": call.id, "progress": progress}
        self._send("data-tool-progress", data=data, transient=True)

    def call_ended(self, call: Call) -> None:
        outcome = call.outcome
        assert outcome is not None
        self.call_started(call)
        if self._parts[call.id] == _ENDED:
            return
        self._parts[call.id] = _ENDED
        if outcome.cause == "denied":
            return self._send("tool-output-denied", toolCallId=call.id)
        # `providerExecuted` stops the page from posting a result that the server already has.
        fields = {"toolCallId": call.id, "providerExecuted": True}
        if outcome.is_error:
            self._send("tool-output-error", **fields, errorText=outcome.text)
        else:
            self._send("tool-output-available", **fields, output=outcome.text)

    def run_ended(self, reason: EndReason) -> None:
        if reason == "done":
            self.show_result(self._transcript.result)
        if self._step != "none":
            self._send("finish-step")
        self._step = "none"
        if reason == "stopped":
            return self._send("abort")
        if reason in RUN_FAILURES:
            self._send("error", errorText=RUN_FAILURES[reason])
        finish_reason = {"done": "stop", "paused": "tool-calls"}.get(reason, "error")
        self._send("finish", finishReason=finish_reason)

    def _show_calls(self, reply: Reply) -> None:
        for call in reply.calls:
            if call.outcome:
                self.call_ended(call)
            elif call.has_started:
                self.call_started(call)

    def _send_whole(self, reply: Reply) -> None:
        if caller := reply.caller:
            if text := reply.joined("text"):
                data = {"toolCallId": caller.id, "name": caller.name, "text": text}
                self._send("data-subagent", id=reply.id, data=data)
            return
        for kind in TEXT_KINDS:
            if text := reply.joined(kind):
                self._add_text(reply, kind, text)
        self._end_step(reply)

    def _fill_step(self) -> None:
        if self._step == "full":
            self._send("finish-step")
        if self._step in ("none", "full"):
            self._send("start-step")
            self._started_in_step.clear()
        self._step = "filling"

    def _end_step(self, reply: Reply) -> None:
        self._fill_step()
        self._close_parts()
        for index, source in enumerate(reply.sources):
            self._send("source-url", sourceId=f"{reply.id}-source-{index}", **source)
        for call in reply.calls:
            if call.pieces and self._streams:
                self._show(call)
        self._step = "full"

    def _add_text(self, reply: Reply, kind: TextKind, delta: str) -> None:
        self._fill_step()
        part = _PARTS[kind]
        if (part_id := f"{reply.id}-{part}") not in self._open:
            self._close_parts()
            self._open[part_id] = part
            self._send(f"{part}-start", id=part_id)
        self._send(f"{part}-delta", id=part_id, delta=delta)

    def _close_parts(self) -> None:
        for part_id, part in self._open.items():
            self._send(f"{part}-end", id=part_id)
        self._open.clear()

    def _show(self, call: Call, for_the_page: bool = False) -> None:
        if call.reply.caller in self._started_in_step and call.id not in self._parts:
            self._fill_step()
            self._step = "full"
        self._parts[call.id] = _SENT if for_the_page else _SHOWN
        fields = {**_names(call), "input": call.arguments, "providerExecuted": not for_the_page}
        self._send("tool-input-available", **fields)

    def _send(self, kind: str, /, **fields: Any) -> None:
        self.out.append({"type": kind, **fields})


def _names(call: Call) -> Json:
    return {"toolCallId": call.id, "toolName": call.name}


def _state_of(part: Json) -> str:
    if not part.get("providerExecuted") and part.get("state") in (
        "input-available",
        "output-available",
    ):
        return _SENT
    return _ENDED if part.get("state") == "output-denied" else _SHOWN
