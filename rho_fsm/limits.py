"""Sizes past which input is refused. Each is far above real use."""

__all__: list[str] = []  # The reference states them; programs should not read or set them.

_MIB = 2**20

SSE_EVENT_BYTES = 16 * _MIB
REPLY_CHARS = 16 * _MIB  # Text, thinking and tool arguments together.
TOOL_CALLS = 1_000  # In one reply.
JSON_DEPTH = 100  # Of a call's arguments, and of what a tool gives to be stored.
SESSION_LINE_BYTES = 128 * _MIB  # Also a line of a trace or a journal.
QUEUED_MESSAGES = 1_000  # In each of steering, follow-ups and notices.
STREAM_BACKLOG = 1_000  # Unread events of `Agent.stream`, at which the model is held back.
RECENT_SESSION_BYTES = 32 * _MIB  # Of the sessions that a web server keeps parsed, as stored.
CHILD_LINES_BYTES = 16 * _MIB  # Of what is stored only to show a nested agent's run again.
FACT_CHARS = 1_000_000  # Of a result that is kept whole because a rule reads it.
