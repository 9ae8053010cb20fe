import pytest

from tests.support.postgres import postgres_url  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.jsonl"
