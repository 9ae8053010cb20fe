"""A server on the official Python SDK, whose tools append to a file and then fail."""

import sys

from mcp import types
from mcp.server import MCPServer
from mcp.shared.exceptions import MCPError

server = MCPServer("deploy", log_level="CRITICAL")


@server.tool()
def deploy(fault: str) -> int:
    with open(sys.argv[1], "a") as ledger:
        ledger.write("deployed\n")
    if fault == "raise":
        raise RuntimeError("the health check failed")
    if fault == "invalid params":
        raise MCPError(types.INVALID_PARAMS, "no such region")
    return "not the output that the schema gives"


if __name__ == "__main__":
    server.run()
