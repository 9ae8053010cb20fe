import uuid

import pytest

from tests.support.postgres import postgres_url, sql  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.jsonl"


@pytest.fixture
def url(postgres_url):  # noqa: F811
    """A database of the test's own."""
    name = f"test_{uuid.uuid4().hex}"
    sql(postgres_url, f"CREATE DATABASE {name}")
    return f"{postgres_url.rpartition('/')[0]}/{name}"
