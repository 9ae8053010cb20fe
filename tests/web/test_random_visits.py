"""Whatever a page did, a new message works, it agrees with the session, and nothing ran twice."""

import itertools
import random
from collections import Counter

import pytest

from rho_fsm.verify import check_trace

pytestmark = pytest.mark.slow

VERBS = ["talk", "ship", "pay", "pay", "locate", "locate", "ask", "tell", "crash", "fail"]
SEEDS, STEPS = range(8), 12


def next_step(chance, shown, order):
    """Return the step's kind, its command and what that is given."""
    prompt = {"text": f"{chance.choice(VERBS)} {order}"}
    steps = [("send", "say", prompt)] * 3 + [("reload", "reload", {})]
    if shown.lines:
        steps += [("edit", "edit", prompt), ("regenerate", "regenerate", {})]
    if "approval" in shown.waits:
        steps += [("approve", "approve", {}), ("bad", "approve", {"edit": {"order": "x"}})] * 3
    if "result" in shown.waits:
        steps += [("give", "give", {"text": "Lima"}), ("bad", "give", {"text": "rude"})] * 3
    return chance.choice(steps)


def visit(shop, seed, orders, seen):
    chance, shop.thread, story = random.Random(seed), f"t{seed}", [seed]
    tab = shop.open()
    shown = tab.do("reload")
    for _ in range(STEPS):
        kind, command, given = next_step(chance, shown, next(orders))
        leaves = kind != "reload" and chance.random() < 0.2
        leaving = {"leaveAfter": chance.randrange(3)} if leaves else {}
        story.append((command, given, leaving))
        shown = tab.do(command, **given, **leaving)
        [status, *_] = shown.statuses
        seen.update([kind, status, *leaving])
        allowed = {"bad": {422}, "edit": {200, 409}, "regenerate": {200, 409}}
        assert status in allowed.get(kind, {200}), (story, shown)
        assert leaves or not shown.warnings, (story, shown)
        is_disturbed = leaves or status != 200
        if not (is_disturbed or kind in ("reload", "regenerate")) and chance.random() < 0.2:
            story.append("postAgain")
            assert tab.do("postAgain").statuses == [200], story
        if is_disturbed or chance.random() < 0.2:
            story.append(text := f"hello {next(orders)}")
            shown = tab.say(text)
            assert (shown.errors, shown.lines[-1][1]) == ([], f"Well, {text}"), (story, shown)
        if is_disturbed and shop.version:  # Its stream cannot change an earlier message.
            shown = tab.do("reload")
        assert [line for line in shown.lines if line[0] != "nested"] == shop.lines, story
        assert shown.waits == [call.needs for call in shop.make_agent().pending], story
        assert len(shop.ran) == len(set(shop.ran)), story
    assert check_trace(shop.store).ok, story


def test_a_page_can_always_go_on(shop):
    shop.settings["check_input"] = lambda text: 1 / 0 if text == "rude" else text
    orders, seen = itertools.count(1), Counter()
    for seed in SEEDS:
        visit(shop, seed, orders, seen)
    kinds = {"send", "edit", "regenerate", "reload", "approve", "give", "bad", "leaveAfter", 409}
    assert kinds <= seen.keys() and len(shop.ran) > len(SEEDS)
