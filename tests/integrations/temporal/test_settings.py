"""Temporal's own client settings, and a worker's intervals. No server is needed."""

import asyncio
from unittest import mock

import pytest

pytest.importorskip("temporalio")

from rho_fsm.errors import ConfigError
from rho_fsm.integrations.temporal import serve
from rho_fsm.integrations.temporal._server import client_for
from tests.integrations.temporal.rig import scripted

HERE = "127.0.0.1:1"


@pytest.mark.parametrize(
    ("named", "used"),
    [
        (None, {"namespace"}),
        ("127.0.0.1:2", set()),
        (HERE, {"namespace", "api_key", "tls", "rpc_metadata"}),
    ],
)
def test_a_namespace_needs_no_address_but_a_key_does(named, used, monkeypatch, tmp_path):
    settings = {
        "TEMPORAL_CONFIG_FILE": str(tmp_path / "absent.toml"),
        "TEMPORAL_NAMESPACE": "billing",
        "TEMPORAL_API_KEY": "a-key",
        "TEMPORAL_GRPC_META_AUTHORIZATION": "another-key",
    }
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    for name, value in (settings | ({"TEMPORAL_ADDRESS": named} if named else {})).items():
        monkeypatch.setenv(name, value)
    with mock.patch("temporalio.client.Client.connect") as connect:
        asyncio.run(client_for(HERE))
    given = connect.call_args.kwargs
    assert given.pop("target_host") == HERE and set(given) == used
    assert given.get("namespace", "billing") == "billing"


@pytest.mark.parametrize(
    ("intervals", "message"),
    [
        ({"heartbeat_interval": 0}, "heartbeat interval"),
        ({"progress_interval": "1"}, "progress interval"),
        ({"progress_interval": float("nan")}, "progress interval"),
        ({"heartbeat_interval": 10, "lost_after": 15}, "three heartbeats, takes from 30"),
    ],
)
def test_a_bad_interval_is_refused_before_anything_is_reached(intervals, message):
    serving = serve(scripted(), HERE, f"postgresql://{HERE}/none", **intervals)
    with pytest.raises(ConfigError, match=message):
        asyncio.run(serving.__aenter__())
