"""The pictures in diagrams/. `python -m tests.draw.stored` draws them again."""

import hashlib
import tempfile
from contextlib import closing
from pathlib import Path

from docs.examples import coding_agent, refunds, support_desk
from docs.examples.coding_agent.scratch import forge_tools
from rho_fsm import draw
from rho_fsm.ledger import Ledger
from rho_fsm.testing import ScriptedProvider
from tests.draw.real_runs import desk

DIAGRAMS = Path(__file__).parents[2] / "diagrams"


def desk_run(language):
    with tempfile.TemporaryDirectory() as folder:
        return draw.sequence(desk(Path(folder)).session, language)


def support_desks_agent(language):
    with closing(support_desk.Shop(":memory:")) as shop:
        return draw.agent(support_desk.make_agent(shop=shop), language)


def coding_agents_page(language):
    tools = [*coding_agent.checkout_tools(DIAGRAMS, "pytest"), *forge_tools(Path("unused"))]
    with Ledger(":memory:") as ledger:
        agent = coding_agent.make_agent(tools, ledger, provider=ScriptedProvider())
        return draw.agent(agent, language)


PICTURES = {
    "lifecycle": draw.lifecycle,
    "calls": draw.calls,
    "refunds": lambda language: draw.agent(refunds.make(), language),
    "support_desk": support_desks_agent,
    "coding_agent": coding_agents_page,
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
