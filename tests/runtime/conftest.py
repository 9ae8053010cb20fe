import contextlib

import pytest

from rho_fsm.testing import monitored
from tests.runtime.rig import scripted


@pytest.fixture
def watched():
    """Like `scripted`, but the agent is held against all the invariants until the test ends.

    It gives the agent, its provider and the list of its events.
    """
    with contextlib.ExitStack() as stack:

        def make(*script, **settings):
            agent, provider = scripted(*script, **settings)
            return agent, provider, stack.enter_context(monitored(agent))

        yield make
