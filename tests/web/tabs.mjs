// Browser tabs, each with an official client. Usage: node tabs.mjs FOLDER
// Each line of input is a command for one tab, and each line of output says what that tab shows.
import { createInterface } from "node:readline";
import { HttpAgent, newChat, sdks } from "./official.mjs";

const tool = { name: "locate", description: "The user's city.", parameters: {} };
const dataUrl = ({ data }) => `data:application/octet-stream;base64,${data}`;
let warnings = [];
console.warn = (text) => warnings.push(String(text));
console.error = () => {};

class Tab {
  statuses = [];
  errors = [];
  resets = 0;
  leaveAfter = Infinity; // How many more pieces of a response arrive before the network fails.

  constructor(options) {
    Object.assign(this, options);
    this.reset([]);
  }

  fetch = async (url, request) => {
    if (request?.body) this.lastPost = request;
    const response = await fetch(url, request);
    this.statuses.push(response.status);
    if (!response.ok || response.status === 204) return response;
    const transform = (piece, out) => {
      this.resets += Buffer.from(piece).includes('"reset-step"');
      this.leaveAfter-- > 0 ? out.enqueue(piece) : out.error(new TypeError("network error"));
    };
    return new Response(response.body.pipeThrough(new TransformStream({ transform })), response);
  };

  async stop() {
    const { done } = this;
    this.abort();
    await done;
  }

  async reload({ url = this.url }) {
    await this.stop();
    Object.assign(this, { url, errors: [] });
    warnings = [];
    await this.load();
  }

  async postAgain() {
    await (await this.fetch(this.url, { ...this.lastPost, signal: undefined })).text();
  }
}

class AgUiTab extends Tab {
  reset() {
    this.agent = new HttpAgent({ url: this.url, threadId: this.thread, fetch: this.fetch });
    this.handedOver = [];
    this.agent.subscribe({
      onRunErrorEvent: ({ event }) => void this.errors.push(event.message),
      onRunFinishedEvent: ({ event: { outcome } }) => {
        this.ending = outcome.type;
        this.handedOver = outcome.pendingToolCallIds ?? [];
      },
    });
  }

  run(more = {}) {
    const resume = this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));
    return this.agent.runAgent({ tools: [tool], resume, ...more });
  }

  content(text, files) {
    const parts = files.map(({ name, data }) => ({
      type: "document",
      source: { type: "data", value: data, mimeType: "application/octet-stream" },
      metadata: { filename: name },
    }));
    return files.length ? [{ type: "text", text }, ...parts] : text;
  }

  dropAnswer(content) {
    const messages = this.agent.messages;
    const at = messages.findLastIndex(({ role }) => role === "user");
    this.agent.setMessages([...messages.slice(0, at), { ...messages[at], ...content }]);
  }

  abort = () => this.agent.abortRun();
  load = () => (this.reset(), this.run());
  regenerate = () => (this.dropAnswer({}), this.run());
  edit = ({ text, files = [] }) => (this.dropAnswer({ content: this.content(text, files) }), this.run());

  say({ text, files = [], content, ...more }) {
    content ??= this.content(text, files);
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.run(more);
  }

  approve({ edit, text }) {
    if (text) this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
    const payload = { approved: true, editedArgs: edit };
    const answer = ({ id }) => ({ interruptId: id, status: "resolved", payload });
    return this.run({ resume: this.agent.pendingInterrupts.map(answer) });
  }

  cancel = () => this.run();

  give({ text, files = [] }) {
    const [toolCallId] = this.handedOver;
    const content = this.content(text, files);
    this.agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content });
    return this.run();
  }

  get shown() {
    const textOf = (content) => (Array.isArray(content) ? content[0].text : content);
    const lines = this.agent.messages
      .filter(({ role, content, metadata }) => content && role !== "reasoning" && !metadata?.isError)
      .map(({ role, content, subagentRunId }) => [subagentRunId ? "nested" : role, textOf(content)]);
    const waits = [...this.agent.pendingInterrupts.map(() => "approval"), ...this.handedOver.map(() => "result")];
    return { lines, waits, ending: this.ending };
  }
}

class UseChatTab extends Tab {
  reset(messages) {
    const ai = sdks[this.version];
    const options = { api: this.url, body: { tools: { locate: tool } }, fetch: (...given) => this.fetch(...given) };
    this.chat = newChat(ai, {
      id: this.thread,
      transport: new ai.DefaultChatTransport(options),
      onError: (error) => this.errors.push(error.message),
      onFinish: ({ finishReason }) => (this.ending = finishReason),
    });
    this.chat.messages = messages;
  }

  abort = () => this.chat.stop();

  async load() {
    const messages = await (await this.fetch(`${this.url}${this.thread}/messages`)).json();
    this.reset(messages.length ? await sdks[this.version].validateUIMessages({ messages }) : []);
    await this.resume();
  }

  parts = (text, files) => [
    { type: "text", text },
    ...files.map((file) => ({ type: "file", url: dataUrl(file), filename: file.name, mediaType: "image/png" })),
  ];
  resume = () => this.chat.resumeStream();
  regenerate = () => this.chat.regenerate();
  say = ({ text, files = [], body }) => this.chat.sendMessage({ parts: this.parts(text, files) }, { body });

  edit({ text, files = [] }) {
    const messageId = this.chat.messages.findLast(({ role }) => role === "user").id;
    return this.chat.sendMessage({ parts: this.parts(text, files), messageId });
  }

  waiting(need) {
    return (this.chat.messages.findLast(({ role }) => role === "assistant")?.parts ?? []).filter(({ state, providerExecuted }) =>
      need === "approval" ? state === "approval-requested" : state === "input-available" && !providerExecuted,
    );
  }

  async approve({ edit, text }) {
    for (const part of this.waiting("approval")) {
      part.input = edit ?? part.input;
      await this.chat.addToolApprovalResponse({ id: part.approval.id, approved: true });
    }
    await (text ? this.say({ text }) : this.chat.sendMessage());
  }

  async give({ text, files = [] }) {
    const [{ toolCallId }] = this.waiting("result");
    await this.chat.addToolOutput({ tool: "locate", toolCallId, output: files.length ? this.parts(text, files) : text });
    await this.chat.sendMessage();
  }

  get shown() {
    const lines = this.chat.messages.flatMap(({ role, parts }) =>
      parts.flatMap(({ type, text, data, state, output, toolCallId }) => {
        if (type === "text") return [[role, text]];
        if (type === "data-subagent") return [["nested", data.text]];
        return state === "output-available" ? [[toolCallId.includes("/") ? "nested" : "tool", output]] : [];
      }),
    );
    const waits = ["approval", "result"].flatMap((need) => this.waiting(need).map(() => need));
    return { lines, waits, ending: this.ending };
  }
}

process.on("unhandledRejection", (error) => warnings.push(`unhandled: ${error.message}`));
const tabs = [];
for await (const line of createInterface({ input: process.stdin })) {
  const { tab: number, command, waits = true, leaveAfter = Infinity, ...given } = JSON.parse(line);
  const tab = (tabs[number] ??= new (given.version ? UseChatTab : AgUiTab)(given));
  if (tab[command]) {
    Object.assign(tab, { statuses: [], errors: [], leaveAfter });
    warnings = [];
    tab.done = tab[command](given).catch((error) => tab.errors.push(error.message));
  }
  if (waits) await tab.done;
  const { statuses, errors, resets } = tab;
  process.stdout.write(`${JSON.stringify({ ...tab.shown, statuses, errors, warnings, resets })}\n`);
}
process.exit();
