import pytest

from tests.draw.stored import DIAGRAMS, PICTURES, stamp

STALE = "stale: run python -m tests.draw.stored"


@pytest.mark.parametrize("name", PICTURES)
def test_a_stored_picture_is_not_stale(name):
    dot = PICTURES[name]("dot")
    is_current = {
        "mmd": (DIAGRAMS / f"{name}.mmd").read_text("utf-8") == PICTURES[name]("mermaid"),
        "dot": (DIAGRAMS / f"{name}.dot").read_text("utf-8") == dot,
        "svg": (DIAGRAMS / f"{name}.svg").read_text("utf-8").endswith(stamp(dot)),
    }
    assert all(is_current.values()), STALE


def test_every_stored_picture_is_checked():
    assert {path.stem for path in DIAGRAMS.iterdir()} == set(PICTURES)
