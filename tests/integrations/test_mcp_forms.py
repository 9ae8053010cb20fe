"""The less usual forms of a server's results, listings and names, on a server in this process."""

import asyncio
import base64
import re

import pytest

pytest.importorskip("mcp")

from mcp import Client, types
from mcp.server import Server
from mcp.shared.exceptions import MCPError

from rho_fsm import Agent, rules
from rho_fsm.integrations.mcp import mcp_tools
from rho_fsm.integrations.mcp._content import output_of
from rho_fsm.testing import ScriptedProvider, call

PDF = b"%PDF-1.7\n"


@pytest.fixture(params=["auto", "legacy"])
def using(request, monkeypatch):
    def run(server, use):
        def client(_, **options):
            return Client(server, mode=request.param, **options)

        async def main():
            async with mcp_tools(["unused"]) as tools:
                return await use(tools) if use else tools

        monkeypatch.setattr("rho_fsm.integrations.mcp._session.Client", client)
        return asyncio.run(main())

    return lambda server, use=None: run(server, use)


def blob(data, mime_type):
    encoded = base64.b64encode(data).decode()
    resource = types.BlobResourceContents(uri="file:///a", blob=encoded, mime_type=mime_type)
    return output_of(types.CallToolResult(content=[types.EmbeddedResource(resource=resource)]))


@pytest.mark.parametrize(
    ("data", "mime_type", "text"),
    [
        ("\ufeffa,é".encode(), "text/csv", "a,é"),
        (b"{}", None, "{}"),
        (b"\xe9", "text/plain; charset=cp1252", "é"),
        (b"PK\3\4\0", "application/zip", "[Content of type application/zip cannot be shown.]"),
        (b"\xe9", "text/plain", "[Content of type text/plain cannot be shown.]"),
    ],
)
def test_a_blob_of_text_is_shown(data, mime_type, text):
    assert blob(data, mime_type).text == text


def test_a_blob_that_is_a_pdf_or_an_image_is_attached_whatever_its_label():
    (document,) = blob(PDF, "application/octet-stream").files
    assert (document.mime_type, base64.b64decode(document.data)) == ("application/pdf", PDF)
    assert blob(b"\x89PNG\r\n\x1a\n", None).images[0].mime_type == "image/png"


def test_structured_content_beside_a_link_reaches_the_model():
    link = types.ResourceLink(name="all", uri="file:///all.csv")
    output = output_of(types.CallToolResult(content=[link], structured_content={"rows": 3}))
    assert output.text == '{"rows":3}\n[all: file:///all.csv]'


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("b", None)},
        {None: ("a", "1"), "1": ("b", ""), "": ("a", "1")},  # It means the end, and starts again.
        {None: ("ab", ""), "": ("", "")},
        {None: ("ab", "")},  # It means the end, and refuses it.
    ],
)
def test_an_empty_cursor_is_followed(using, pages):
    async def list_tools(ctx, params):
        if (cursor := params and params.cursor) not in pages:
            raise MCPError(types.INVALID_PARAMS, "no such cursor")
        names, following = pages[cursor]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools, next_cursor=following)

    assert [each.name for each in using(Server("s", on_list_tools=list_tools))] == ["a", "b"]


def test_a_server_without_tools_gives_an_empty_list_and_its_instructions(using):
    tools = using(Server("s", instructions="Read the resources."))
    assert (tools, tools.instructions) == ([], "Read the resources.")


def test_a_parameter_that_claude_would_refuse_has_one_alias_and_the_server_gets_its_own(using):
    fields = {
        "$filter": {"type": "string"},
        "$top": {"type": "integer", "default": 5},
        "_top": {"$ref": "#/properties/$filter"},
        "x" * 70: {},
    }
    schema = {"type": "object", "properties": fields, "required": ["$filter"]}
    got = []

    async def list_tools(ctx, params):
        return types.ListToolsResult(tools=[types.Tool(name="find", input_schema=schema)])

    async def call_tool(ctx, params):
        got.append(params.arguments)
        return types.CallToolResult(content=[])

    sent = [{"_filter": "a"}, {"$filter": "a"}, {"_filter": "b", "$filter": "c"}, {"$filter": "d"}]
    model = ScriptedProvider([call("find", **each) for each in sent], default="Done.")

    async def use(tools):
        once = rules.at_most(1, "find", same="_filter")
        await Agent("any", provider=model, tools=tools, rules=[once]).run("Go")

    using(Server("s", on_list_tools=list_tools, on_call_tool=call_tool), use)
    assert got == [{"$filter": "a", "$top": 5}, {"$filter": "d", "$top": 5}]
    shown = model.requests[0].tools[0].parameters
    assert len(shown["properties"]) == 4 and shown["required"] == ["_filter"]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in shown["properties"])
    assert shown["properties"]["_top"] == {"$ref": "#/properties/_filter"}
