"""The pictures in diagrams/. `python -m tests.draw.stored` draws them again."""

import hashlib
import tempfile
from contextlib import closing
from pathlib import Path

from docs.examples import refunds, support_desk
from rho_fsm import draw
from tests.draw.real_runs import desk

DIAGRAMS = Path(__file__).parents[2] / "diagrams"


def desk_run(language):
    with tempfile.TemporaryDirectory() as folder:
        return draw.sequence(desk(Path(folder)).session, language)


def support_desks_agent(language):
    with closing(support_desk.Shop(":memory:")) as shop:
        return draw.agent(support_desk.make_agent(shop=shop), language)


PICTURES = {
    "lifecycle": draw.lifecycle,
    "calls": draw.calls,
    "refunds": lambda language: draw.agent(refunds.make(), language),
    "support_desk": support_desks_agent,
    "run": desk_run,
}


def stamp(dot):
    """An SVG's geometry changes with Graphviz's version, so it ends with a digest of its source."""
    return f"<!-- Drawn from DOT with SHA-256 {hashlib.sha256(dot.encode()).hexdigest()} -->\n"


if __name__ == "__main__":
    for name, drawn in PICTURES.items():
        dot = drawn("dot")
        (DIAGRAMS / f"{name}.mmd").write_bytes(drawn("mermaid").encode())
        (DIAGRAMS / f"{name}.dot").write_bytes(dot.encode())
        (DIAGRAMS / f"{name}.svg").write_bytes(draw.render(dot, "svg") + stamp(dot).encode())
