// A server on the official TypeScript SDK, whose tool appends to a file and then fails.
const { appendFileSync } = require("node:fs");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const { ErrorCode, McpError } = require("@modelcontextprotocol/sdk/types.js");
const { z } = require("zod");

const server = new McpServer({ name: "deploy", version: "1" });
const schemas = { inputSchema: { fault: z.string() }, outputSchema: { id: z.number() } };
server.registerTool("deploy", schemas, async ({ fault }) => {
  appendFileSync(process.argv[2], "deployed\n");
  if (fault === "raise") throw new Error("the health check failed");
  if (fault === "invalid params") throw new McpError(ErrorCode.InvalidParams, "no such region");
  return { content: [], structuredContent: { id: "not the output that the schema gives" } };
});
server.connect(new StdioServerTransport());
