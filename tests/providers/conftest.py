import os

import pytest

from rho_fsm.providers._vendors import VENDORS
from tests.support.llama import gguf_file, llama

__all__ = ["gguf_file", "llama"]

_PREFIXES = (*[name.upper() for name in VENDORS], "AWS_", "AZURE_", "GOOGLE_", "CLOUD_ML_")


@pytest.fixture(autouse=True)
def _no_accounts(monkeypatch):
    """No test may see the keys, gateways or cloud accounts of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(_PREFIXES):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
