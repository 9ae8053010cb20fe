import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own may be too long for a socket.
        yield Path(folder) / "s"
