"""Clipping a batch's results so that the next request fits the model's context window."""

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.base.text import clip
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls._results import keeping
from rho_fsm.core.log._open_calls import Answer
from rho_fsm.messages import Text

MAX_SUMMARY_TOKENS = 8192
_BYTES_PER_TOKEN = 3  # This is lower than for prose, because tools return JSON, code and numbers.
_SMALLEST_SHARE = 400  # Bytes. Less than this would tell the model nothing.
_NOTE = "\n[This result was clipped to fit the context window. Ask for less at a time.]"


def compaction_threshold(draft: Draft, window: int) -> int:
    return window - min(draft.setup.policy.reserve_tokens, window // 4)


def fitted(draft: Draft, answers: list[Answer]) -> list[Answer]:
    """Compaction cannot cut inside a batch, so its results must fit beside a summary."""
    window, items = draft.window, draft.outline.items
    if window is None or not draft.behaviour.guards_the_window:
        return answers
    reply_tokens = next((item.tokens for item in reversed(items) if item.call_ids), 0)
    taken = draft.setup.toolset.prompt_tokens + min(window // 5, MAX_SUMMARY_TOKENS) + reply_tokens
    room = (compaction_threshold(draft, window) - taken) * _BYTES_PER_TOKEN
    sizes = [len(answer.message.text.encode(errors="replace")) for answer in answers]
    share = _fair_share(sizes, room)
    return [
        _clipped(draft, answer, share / size) if size > share and answer.entry is None else answer
        for answer, size in zip(answers, sizes, strict=True)
    ]


def _fair_share(sizes: list[int], room: int) -> int:
    """The largest size limit per result at which all fit. Small results leave room for others."""
    for count, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * count > room:
            return max(room // count, _SMALLEST_SHARE)
        room -= size
    return max(sizes, default=0)


def _clipped(draft: Draft, answer: Answer, fraction: float) -> Answer:
    message = answer.message
    text = clip(message.text, max(int(len(message.text) * fraction) - len(_NOTE), 1)) + _NOTE
    images = [block for block in message.content if not isinstance(block, Text)]
    clipped = evolve(message, content=(Text(text), *images))
    if draft.behaviour.states_facts and message.whole is None and not message.clipped:
        clipped = keeping(draft, clipped, message.text)
    return replace(answer, message=clipped)
