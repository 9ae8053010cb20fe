"""The desk's proof and its ordeal. Run them with `pytest docs/examples/support_desk`."""

from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm.testing import ordeals
from rho_fsm.verify import verify

from . import CLAIMS, Shop, make_agent

ARGUMENTS = {"order_id": st.sampled_from([1041, 1042]), "cents": st.sampled_from([900, 9000])}


def test_the_claims_hold_whatever_the_model_does():
    report = verify(make_agent(), claims=CLAIMS)
    assert report.ok, "\n".join(map(str, [*report.violations, *report.traps, *report.dead_tools]))
    assert report.proved == [claim.name for claim in CLAIMS]


@settings(deadline=None)
@given(ordeals(arguments=ARGUMENTS, crashes=True))
def test_no_order_is_made_good_twice(ordeal):
    """The model makes up its calls, people answer as they please, and the process crashes."""
    with closing(Shop()) as shop:
        ordeal.run(lambda provider, session: make_agent(provider, session, shop=shop))
        orders = [order for action, order, _ in shop.ledger() if action in ("refund", "replace")]
    assert len(orders) == len(set(orders)), "an order was made good twice"
