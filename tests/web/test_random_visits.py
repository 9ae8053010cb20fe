"""Whatever a page did, a new message works, it agrees with the session, and nothing ran twice.

The server has its default options, and the page never removes a message that was refused.
"""

import itertools
import random
from collections import Counter

import pytest

from rho_fsm.verify import check_trace
from tests.web.tabs import LOWEST_AI, with_the_lowest_ai

pytestmark = pytest.mark.slow

VERBS = ["talk", "ship", "pay", "pay", "locate", "ask", "tell", "crash", "fail", "stumble"]
SEEDS, STEPS = range(5), 14
STATUSES = {"edit": {200, 409}, "regenerate": {200, 409}}
REFUSED = ("bad answer", "bad message", "bad edit and message")


class Visit:
    def __init__(self, shop, seed, orders, seen):
        shop.thread = f"t{seed}"
        self.shop, self.chance, self.orders, self.seen = shop, random.Random(seed), orders, seen
        self.story, self.tab = [seed], shop.open()
        self.shown = self.tab.do("reload")

    def do(self, command, **given):
        self.story.append((command, given))
        self.shown = self.tab.do(command, **given)
        return self.shown

    def answer(self):
        if "approval" in self.shown.waits:
            return "approve", {}
        return "give", {"text": "Lima"}

    def choose(self):
        """Return the step's kind, its command and what that is given."""
        prompt = {"text": f"{self.chance.choice(VERBS)} {next(self.orders)}"}
        steps = [("send", "say", prompt)] * 9 + [("reload", "reload", {})]
        steps += [("reload in mid-reply", "say", prompt), ("stop", "say", prompt)]
        if self.shown.lines:
            steps += [("edit", "edit", prompt), ("regenerate", "regenerate", {})]
        if self.shown.waits:
            steps += [("answer", *self.answer()), ("bad message", "say", {"text": "rude"})]
        if "approval" in self.shown.waits:
            edit = {"edit": {"order": "x"}}
            steps += [("bad answer", "approve", edit)]
            steps += [("bad edit and message", "approve", edit | prompt)]
        if "result" in self.shown.waits:
            steps += [("bad answer", "give", {"text": "rude"})]
        # What is seldom possible is preferred when it is.
        return self.chance.choices(steps, [1 / (1 + self.seen[kind]) ** 2 for kind, *_ in steps])[0]

    def step(self):
        """Return whether the page may now differ from the session, until its next message."""
        shop, (kind, command, given) = self.shop, self.choose()
        self.seen[kind] += 1
        if kind in ("reload in mid-reply", "stop"):
            self.story.append((kind, given))
            shop.begin(self.tab, **given)
            return self.stop() if kind == "stop" else self.reload_in_mid_reply()
        if kind in REFUSED:
            return self.be_refused(kind, command, given)
        leaves = kind != "reload" and self.chance.random() < 0.2
        leaving = {"leaveAfter": self.chance.randrange(3)} if leaves else {}
        [status, *_] = self.do(command, **given, **leaving).statuses
        self.seen.update([status, *leaving])
        assert status in STATUSES.get(kind, {200})
        assert leaves or not self.shown.warnings
        if leaves or status != 200:
            return True
        if kind not in ("reload", "regenerate") and self.chance.random() < 0.2:
            assert self.do("postAgain").statuses == [200]
        return False

    def be_refused(self, kind, command, given):
        stored, (answer, value) = self.shop.store.load(), self.answer()
        assert (self.do(command, **given).statuses, self.shop.store.load()) == ([422], stored)
        # The lowest version answers only the calls of its last message.
        if kind == "bad message" and self.shop.version != LOWEST_AI:
            assert self.do(answer, **value).errors == []
            assert self.shop.lines[-1][1].startswith(
                ("Well, Paid", "Well, Well, Paid", "Well, Lima")
            )
        return True

    def stop(self):
        shop, ran = self.shop, [*self.shop.ran]
        shop.stop(self.tab)
        shop.model.goes_on.set()
        self.say_hello()
        assert shop.ran == ran
        return True

    def reload_in_mid_reply(self):
        self.tab.do("reload", waits=False)
        self.tab.until(self.shop.is_following)
        self.shop.model.goes_on.set()
        shown = self.do("look")
        assert shown.errors or shown.ending in ("success", "interrupt", "stop", "tool-calls")
        assert shown.errors in ([], ["The agent could not finish its reply."])
        return False

    def say_hello(self):
        shown = self.do("say", text=(text := f"hello {next(self.orders)}"))
        assert (shown.errors, shown.lines[-1][1]) == ([], f"Well, {text}")

    def check(self, is_disturbed):
        shop = self.shop
        if is_disturbed or self.chance.random() < 0.2:
            self.say_hello()
        if is_disturbed and shop.version:  # Its stream cannot change an earlier message.
            self.do("reload")
        assert [line for line in self.shown.lines if line[0] != "nested"] == shop.lines
        assert self.shown.waits == [call.needs for call in shop.make_agent().pending]
        assert len(shop.ran) == len(set(shop.ran))


@with_the_lowest_ai
def test_a_page_can_always_go_on(shop):
    orders, seen = itertools.count(1), Counter()
    for seed in SEEDS:
        visit = Visit(shop, seed, orders, seen)
        try:
            for _ in range(STEPS):
                visit.check(visit.step())
        except AssertionError as error:
            error.add_note(f"{visit.story}\n{visit.shown}")
            raise
        assert check_trace(shop.store).ok, visit.story
    kinds = {"send", "edit", "regenerate", "reload", "reload in mid-reply", "stop", "answer"}
    assert {*kinds, *REFUSED, "leaveAfter", 409} <= seen.keys() and len(shop.ran) > len(SEEDS)
    assert any(request.messages[-1].text.startswith("stumble") for request in shop.model.requests)
