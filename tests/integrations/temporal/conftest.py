import uuid

import pytest

from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.temporal import temporal_address  # noqa: F401


@pytest.fixture
def site(temporal_address, postgres_url, tmp_path):  # noqa: F811
    from tests.integrations.temporal.rig import Site

    return Site(temporal_address, postgres_url, f"test-{uuid.uuid4().hex[:8]}", tmp_path)
