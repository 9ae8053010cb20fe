import pytest

from tests.support.postgres import postgres_url  # noqa: F401
from tests.web.site import AgUiPage, UseChatPage
from tests.web.tabs import node, shop  # noqa: F401


@pytest.fixture(params=[AgUiPage(), UseChatPage()], ids=["ag_ui", "vercel"])
def client(request):
    pytest.importorskip("starlette")
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """A request for a busy thread is refused at once."""
    monkeypatch.setattr("rho_fsm.web._exchange.BUSY_SECONDS", 0)
    monkeypatch.setattr("rho_fsm.web._leaving.GRACE_SECONDS", 0)
