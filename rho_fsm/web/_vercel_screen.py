"""A conversation's changes as the chunks of the AI SDK's UI message stream."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from rho_fsm.errors import ConfigError
from rho_fsm.events import EndReason, Event
from rho_fsm.web._errors import RUN_FAILURES
from rho_fsm.web._items import Call, Json, Prompt, Reply, Screen, TextKind
from rho_fsm.web._transcript import Transcript

SdkVersion: TypeAlias = Literal[6, 7]

_PARTS = {"text": "text", "thinking": "reasoning"}
# The states of a tool's part that are told apart here. All that follow them count as ended.
_ASKED, _SENT, _SHOWN, _ENDED = "approval-requested", "sent", "input-available", "ended"


def to_vercel(events: Iterable[Event], *, sdk_version: SdkVersion = 7) -> Iterator[Json]:
    """One session's events, of any number of runs, as UI message chunks.

    Version 6 of the SDK cannot take text back, so it is sent each reply once that is whole.
    """
    transcript = Transcript()
    transcript.screen = VercelScreen(transcript, checked_version(sdk_version))
    return (chunk for event in events for chunk in transcript.translate([event]))


def checked_version(sdk_version: SdkVersion) -> SdkVersion:
    if sdk_version not in (6, 7):
        raise ConfigError(f"sdk_version is 6 or 7, the major version of `ai`, not {sdk_version!r}")
    return sdk_version


class VercelScreen(Screen):
    """A response is one message of the page's, with a step for each reply.

    A step stays open until the next one starts, so that the calls of its sub-agents join it. After
    a reset it is empty, and the next attempt fills it. `_parts` has the state of each call that
    the message holds: the SDK fails on an output for any other.
    """

    def __init__(self, transcript: Transcript, sdk_version: SdkVersion) -> None:
        super().__init__()
        self._transcript, self._streams = transcript, sdk_version >= 7
        self._step: Literal["none", "empty", "filling", "full"] = "none"
        self._open: dict[str, str] = {}  # The type of each open part, by its id.
        self._parts: dict[str, str] = {}

    def catch_up(self, steps: int, parts: Mapping[str, Json]) -> None:
        """Send what the page's message lacks of the answer to the latest prompt.

        The message has `steps` steps and these tool `parts`, by the ids of their calls.
        """
        items = self._transcript.items
        prompts = [at for at, item in enumerate(items) if isinstance(item, Prompt)]
        for reply in items[prompts[-1] + 1 if prompts else 0 :]:
            assert isinstance(reply, Reply)
            steps -= reply.caller is None
            if steps < 0:
                self._tell_whole(reply)
            for call in reply.calls:
                if call.id in parts:
                    self._parts[call.id] = _state_of(parts[call.id])
                if call.outcome:
                    self.call_ended(call)

    def run_started(self) -> None:
        self._send("start")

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
            self._tell_whole(reply)

    def reply_discarded(self, reply: Reply) -> None:
        if self._step == "filling" and reply.caller is None:
            self._close_parts()
            self._send("reset-step")
            self._step = "empty"

    def call_waits(self, call: Call) -> None:
        if call.needs == "approval":
            if call.id not in self._parts:
                self._show(call)
            self._send("tool-approval-request", approvalId=call.call_id, toolCallId=call.id)
            self._parts[call.id] = _ASKED
        elif self._parts.get(call.id) != _SENT:
            # Only now, after the rules and any approval, does the page's `onToolCall` get it.
            self._show(call, for_the_page=True)

    def call_edited(self, call: Call) -> None:
        if call.id in self._parts:
            self._show(call)

    def call_progressed(self, call: Call, progress: Any) -> None:
        data = {"toolCallId": call.id, "progress": progress}
        self._send("data-tool-progress", data=data, transient=True)

    def call_ended(self, call: Call) -> None:
        state, outcome = self._parts.get(call.id, _ENDED), call.outcome
        assert outcome is not None
        if state == _ENDED:
            return
        self._parts[call.id] = _ENDED
        if outcome.denied:
            return self._send("tool-output-denied", toolCallId=call.id)
        # Once the server has a result, it must not make the page send the message again.
        fields = {"toolCallId": call.id, "providerExecuted": True}
        if outcome.is_error:
            self._send("tool-output-error", **fields, errorText=outcome.text)
        else:
            self._send("tool-output-available", **fields, output=outcome.text)

    def run_ended(self, reason: EndReason) -> None:
        if reason == "done" and (result := self._transcript.result) is not None:
            self._send("data-result", id="result", data=result)
        if self._step != "none":
            self._send("finish-step")
        self._step = "none"
        if reason == "stopped":
            return self._send("abort")
        if reason in RUN_FAILURES:
            self._send("error", errorText=RUN_FAILURES[reason])
        finish_reason = {"done": "stop", "paused": "tool-calls"}.get(reason, "error")
        self._send("finish", finishReason=finish_reason)

    def _tell_whole(self, reply: Reply) -> None:
        if caller := reply.caller:
            if text := reply.joined("text"):
                data = {"toolCallId": caller.id, "name": caller.name, "text": text}
                self._send("data-subagent", id=reply.id, data=data)
            for call in reply.calls:
                self._show(call)
            return
        for kind in reply.pieces:
            if text := reply.joined(kind):
                self._add_text(reply, kind, text)
        self._end_step(reply)

    def _fill_step(self) -> None:
        if self._step == "full":
            self._send("finish-step")
        if self._step in ("none", "full"):
            self._send("start-step")
        self._step = "filling"

    def _end_step(self, reply: Reply) -> None:
        self._fill_step()
        self._close_parts()
        for call in reply.calls:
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
        self._parts[call.id] = _SENT if for_the_page else _SHOWN
        fields = {**_names(call), "input": call.arguments, "providerExecuted": not for_the_page}
        self._send("tool-input-available", **fields)

    def _send(self, kind: str, /, **fields: Any) -> None:
        self.out.append({"type": kind, **fields})


def _names(call: Call) -> Json:
    return {"toolCallId": call.id, "toolName": call.name}


def _state_of(part: Json) -> str:
    if not part.get("providerExecuted") and part.get("state") in (_SHOWN, "output-available"):
        return _SENT
    return _ENDED if part.get("state") == "output-denied" else _SHOWN
