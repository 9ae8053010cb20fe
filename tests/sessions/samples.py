"""Small sessions, as entries and as the lines of a file."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from rho_fsm.entries import MessageEntry
from rho_fsm.messages import Text, UserMessage

ROOT = Path(__file__).parents[2]
TIME = "2026-01-02T03:04:05.000Z"
SESSION_ID = "0b5e7c1a-52d3-4f0e-9a61-7d2c8e4b3f90"
HEADER = {"type": "session", "version": 3, "id": SESSION_ID, "timestamp": TIME, "cwd": "/project"}


def said(number, text=None, parent=None):
    parent = parent or (str(number - 1) if number > 1 else None)
    return MessageEntry(str(number), parent, 0, UserMessage((Text(text or f"m{number}"),)))


def record(number, text=None, **changes):
    parent = str(number - 1) if number > 1 else None
    message = {"role": "user", "content": text or f"m{number}"}
    place = {"type": "message", "id": str(number), "parentId": parent, "timestamp": TIME}
    return place | {"message": message} | changes


def jsonl(*records):
    lines = [json.dumps(item, separators=(",", ":"), ensure_ascii=False) for item in records]
    return "".join(line + "\n" for line in lines).encode("utf-8", "backslashreplace")


def is_private(path):
    return sys.platform == "win32" or path.stat().st_mode & 0o777 == 0o600  # It has no modes.


def texts(store):
    return [entry.message.text for entry in store.load()]


def write(store, *entries):
    store.lock()
    try:
        store.load()
        store.append(entries)
    finally:
        store.unlock()
    return store


@contextmanager
def process(code, *arguments):
    """A Python process that has printed its first line. It is killed afterwards."""
    command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, cwd=ROOT) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            yield child
        finally:
            child.kill()
