"""`rho-fsm show`."""

import click

from rho_fsm.cli._source import conversation_option, opened, postgres_option
from rho_fsm.cli._terminal import print_out
from rho_fsm.cli._transcript import transcripts
from rho_fsm.errors import ConfigError
from rho_fsm.recordings.sources import only_conversation, read_recording


@click.command("show")
@click.argument("trace", metavar="FILE")
@click.option("--full", is_flag=True, help="Do not shorten results, arguments or thinking.")
@click.option("--session-id", metavar="ID", help="Print only this session.")
@conversation_option
@postgres_option
def command(
    trace: str, full: bool, session_id: str | None, conversation: int | None, postgres: str | None
) -> None:
    """It has each call with its arguments and result, who approved or denied it, compactions, what
    still waits, and the cost. FILE is a session file, a trace from `rho-fsm run --json`, or either
    of pi's, or another agent's messages or log; - is standard input.

    \b
    Examples:
      rho-fsm show chat.jsonl
      rho-fsm show SESSION_ID --postgres postgresql://localhost/agents
    """
    with opened(trace, postgres) as source:
        records = read_recording(source, partial=True)
        if conversation is not None:
            records = only_conversation(records, conversation)
        found = transcripts((r for r in records if session_id in (None, r.session_id)), full)
    if not found:
        raise ConfigError(f"{trace} has no session {session_id!r}")
    for number, transcript in enumerate(found):
        if number:
            print_out()
        for text, style in transcript.lines():
            print_out(text, **style)
