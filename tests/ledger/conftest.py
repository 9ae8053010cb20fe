import pytest

from rho_fsm.ledger import Ledger
from tests.ledger.shop import Shop
from tests.support.postgres import postgres_url, sql  # noqa: F401


@pytest.fixture
def url(postgres_url):  # noqa: F811
    """An empty database."""
    sql(postgres_url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_url


@pytest.fixture(
    params=["file", pytest.param("server", marks=[pytest.mark.slow, pytest.mark.posix])]
)
def place(request, tmp_path):
    return tmp_path / "shop.ledger" if request.param == "file" else request.getfixturevalue("url")


@pytest.fixture
def ledger(place):
    with Ledger(place) as ledger:
        yield ledger


@pytest.fixture
def shop(ledger):
    return Shop(ledger)
