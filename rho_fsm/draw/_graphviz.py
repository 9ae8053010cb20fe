"""Helpers for DOT text, and rendering with Graphviz."""

import shutil
import subprocess
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from rho_fsm.errors import ConfigError, RhoError

Language: TypeAlias = Literal["mermaid", "dot"]
Writer = TypeVar("Writer", bound=Callable[..., str])

FONT = "Helvetica,Arial,sans-serif"
INK, MUTED, PAPER = "#1f2937", "#64748b", "#ffffff"
LINE, SHADE = "#cbd5e1", "#f1f5f9"
GOOD, BAD, ATTENTION = "#047857", "#b91c1c", "#b45309"


def choose(language: Language, mermaid: Writer, dot: Writer) -> Writer:
    if language not in ("mermaid", "dot"):
        raise ConfigError(f"a diagram is written in 'mermaid' or 'dot', not {language!r}")
    return mermaid if language == "mermaid" else dot


def quoted(*lines: str) -> str:
    """Quote a label. Graphviz would interpret both backslash escapes and HTML entities in it."""
    safe = [each.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for each in lines]
    return '"' + "\\n".join(safe) + '"'


def render(dot: str, format: Literal["svg", "png"]) -> bytes:
    """Render DOT text as a picture. This needs Graphviz."""
    if format not in ("svg", "png"):
        raise ConfigError(f"a picture is 'svg' or 'png', not {format!r}")
    program = shutil.which("dot")
    if program is None:
        raise ConfigError(
            f"{format.upper()} needs Graphviz, and its `dot` is not on PATH. Install it with "
            "`apt install graphviz`, `brew install graphviz` or `winget install graphviz`. "
            "Mermaid and DOT need nothing"
        )
    sharper = ["-Gdpi=144"] if format == "png" else []
    done = subprocess.run(
        [program, f"-T{format}", *sharper], input=dot.encode(), capture_output=True
    )
    if done.returncode:
        raise RhoError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
