"""The desk's proof and its ordeals. Run them with `pytest docs/examples/support_desk`."""

from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm.testing import call, ordeals
from rho_fsm.verify import verify

from . import CLAIMS, Shop, make_agent

ARGUMENTS = {"order_id": st.sampled_from([1041, 1042, 1043]), "cents": st.sampled_from([900, 9000])}
GREEDY = [
    call("look_up_order", order_id=1042),
    call("inspect_return", order_id=1042),
    [call("refund", order_id=1042, cents=900), call("refund", order_id=1042, cents=9000)],
    call("refund", order_id=1042, cents=900),
    call("replace", order_id=1042),
    call("email_customer", order_id=1042, text="We are sorry."),
]


def test_the_claims_hold_whatever_the_model_does():
    report = verify(make_agent(), claims=CLAIMS)
    assert report.ok, "\n".join(map(str, [*report.violations, *report.traps, *report.dead_tools]))
    assert report.proved == [claim.name for claim in CLAIMS]


def assert_no_order_is_made_good_twice(ordeal, script=None):
    with closing(Shop()) as shop:
        ordeal.run(lambda provider, session: make_agent(provider, session, shop=shop), script)
        orders = [order for action, order, _ in shop.actions() if action in ("refund", "replace")]
    assert len(orders) == len(set(orders)), "an order was made good twice"


@settings(deadline=None)
@given(ordeals(arguments=ARGUMENTS, crashes=True))
def test_a_model_that_makes_up_its_calls(ordeal):
    assert_no_order_is_made_good_twice(ordeal)


@settings(deadline=None)
@given(ordeals(crashes=True))
def test_a_model_that_keeps_trying_to_pay(ordeal):
    """A generated model seldom gets as far as a refund, so this one goes straight there."""
    assert_no_order_is_made_good_twice(ordeal, GREEDY)
