"""An MCP server for the tests: on stdio, or with `http` on a loopback port that it prints."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError

NAMES = ["add", "files.list", "files_list", "x" * 80, "picture", "data", "fail", "raise", "hang"]
NAMES += ["cancelled", "pid", "die", "2fa", "refuse", "grow"]
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
ADD = {"type": "object", "properties": NUMBERS, "required": ["a"]}
bus = InMemorySubscriptionBus()
cancelled = []


async def list_tools(ctx, params):
    start = int(params.cursor or 0) if params else 0
    page = [
        types.Tool(
            name=name,
            input_schema=ADD if name == "add" else {"type": "object"},
            annotations=types.ToolAnnotations(read_only_hint=name == "pid"),
        )
        for name in NAMES[start : start + 5]
    ]
    more = start + 5 < len(NAMES)
    return types.ListToolsResult(tools=page, next_cursor=str(start + 5) if more else None)


def text(value, **options):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **options)


async def call_tool(ctx, params):
    match params.name:
        case "add":
            return text(params.arguments["a"] + 1, structured_content=params.arguments)
        case "picture":
            image = types.ImageContent(data="iVBORw==", mime_type="image/png")
            sound = types.AudioContent(data="AAAA", mime_type="audio/wav")
            return types.CallToolResult(content=[image, sound])
        case "data":
            return types.CallToolResult(content=[], structured_content={"n": 1})
        case "fail":
            return text("no luck", is_error=True)
        case "raise":
            raise ValueError("broken")
        case "refuse":
            raise MCPError(params.arguments["code"], "no such order")
        case "grow":
            NAMES.append(params.arguments["name"])
            await bus.publish(ToolsListChanged())
            await ctx.session.send_tool_list_changed()
        case "hang":
            try:
                await ctx.session.report_progress(1, 2, "half")
                await anyio.sleep_forever()
            finally:
                cancelled.append(True)
        case "cancelled":
            return text(len(cancelled))
        case "pid":
            return text(os.getpid())
        case "die":
            os._exit(1)
    return text(params.name)


class ChangingServer(Server):
    def create_initialization_options(self):
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


server = ChangingServer(
    "test",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(bus),
)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:] == ["http"]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([listener])
    else:
        anyio.run(serve_stdio)
