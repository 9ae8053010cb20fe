// The official clients as judges. Usage: node clients.mjs FOLDER TASK < input.json
import { readFileSync } from "node:fs";
import { HttpAgent, newChat, sdks } from "./official.mjs";

const task = process.argv[3];

let warnings = [];
console.warn = (text) => warnings.push(String(text));
console.error = () => {};

const asBody = (events) => events.map((event) => `data: ${JSON.stringify(event)}\n\n`).join("");
const answering = (events) => async () =>
  new Response(asBody(events), { headers: { "content-type": "text/event-stream" } });

const tasks = {
  async judgeAgUi(streams) {
    const verdicts = [];
    for (const events of streams) {
      warnings = [];
      const agent = new HttpAgent({ url: "unused", fetch: answering(events) });
      const refusal = await agent.runAgent().then(() => null, (error) => String(error.message));
      verdicts.push({ refusal, warnings, messages: agent.messages });
    }
    return verdicts;
  },

  async judgeVercel({ version, streams }) {
    const ai = sdks[version];
    const verdicts = [];
    for (const chunks of streams) {
      const transport = new ai.DefaultChatTransport({ fetch: answering(chunks) });
      const stream = await transport.sendMessages({ chatId: "c", messages: [] });
      const errors = [];
      let parts = [];
      const onError = (error) => errors.push(error.message);
      for await (const message of ai.readUIMessageStream({ stream, onError })) parts = message.parts;
      verdicts.push({ errors, parts });
    }
    return verdicts;
  },

  // Says each prompt, answering approvals and the page's tool until the agent is done.
  async talkAgUi({ url, prompts, edit, tools }) {
    const agent = new HttpAgent({ url, threadId: "t" });
    const seen = { errors: [], results: [], argumentDeltas: 0 };
    let pending;
    agent.subscribe({
      onRunErrorEvent: ({ event }) => void seen.errors.push(event.message),
      onRunFinishedEvent: (end) => void (pending = end.pendingToolCallIds ?? []),
      onToolCallArgsEvent: () => void seen.argumentDeltas++,
    });
    const run = async (resume) => {
      pending = [];
      const { result } = await agent.runAgent({ tools, resume });
      if (result) seen.results.push(result);
    };
    for (const [number, content] of prompts.entries()) {
      if (content === "(regenerate)") {
        agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex((m) => m.role === "user") + 1));
      } else {
        agent.addMessage({ id: `u${number}`, role: "user", content });
      }
      await run();
      while (agent.pendingInterrupts.length || pending.length) {
        for (const toolCallId of pending) {
          agent.addMessage({ id: `mine-${toolCallId}`, role: "tool", toolCallId, content: "Lima" });
        }
        await run(
          agent.pendingInterrupts.map(({ id, metadata }) => ({
            interruptId: id,
            status: "resolved",
            payload: { approved: true, ...(metadata.name === "refund" && { editedArgs: edit }) },
          })),
        );
      }
    }
    const reloaded = new HttpAgent({ url, threadId: "t" });
    await reloaded.runAgent();
    return { ...seen, warnings, messages: agent.messages, reloaded: reloaded.messages };
  },

  async talkVercel({ url, version, prompts, edit, tools }) {
    const ai = sdks[version];
    const seen = { errors: [], pageCalls: [], requests: 0 };
    let underWay = 0;
    const chat = newChat(ai, {
      id: "t",
      transport: new ai.DefaultChatTransport({
        api: url,
        body: { tools: Object.fromEntries(tools.map((tool) => [tool.name, tool])) },
        fetch: (...given) => (seen.requests++, underWay++, fetch(...given)),
      }),
      sendAutomaticallyWhen: (options) =>
        ai.lastAssistantMessageIsCompleteWithToolCalls(options) ||
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(options),
      onToolCall({ toolCall: { toolName, toolCallId } }) {
        seen.pageCalls.push(toolName);
        chat.addToolOutput({ tool: toolName, toolCallId, output: "Lima" });
      },
      onError: (error) => seen.errors.push(error.message),
      onFinish: () => underWay--,
    });
    const settled = async () => {
      do await new Promise((wake) => setTimeout(wake, 20));
      while (underWay);
    };
    const asked = () => chat.lastMessage.parts.find((part) => part.state === "approval-requested");
    for (const text of prompts) {
      await (text === "(regenerate)" ? chat.regenerate() : chat.sendMessage({ text }));
      await settled();
      for (let part; (part = asked()); await settled()) {
        if (part.type === "tool-refund") part.input = edit;
        await chat.addToolApprovalResponse({ id: part.approval.id, approved: true });
      }
    }
    return { ...seen, messages: chat.messages };
  },
};

process.stdout.write(JSON.stringify(await tasks[task](JSON.parse(readFileSync(0, "utf8")))));
