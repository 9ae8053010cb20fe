// Loads the official clients from the folder that is the first argument.
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const folder = process.argv[2];
const { resolve } = createRequire(join(folder, "package.json"));
const load = (name) => import(pathToFileURL(resolve(name)));
export const { HttpAgent } = await load("@ag-ui/client");
export const sdks = { 6: await load("ai6"), 7: await load("ai"), "7.0.70": await load("ai7") };

// What useChat is, without React.
export function newChat(ai, options) {
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
    snapshot: structuredClone,
  };
  return new (class extends ai.AbstractChat {})({ ...options, state });
}
