// Runs the conversation of make.py through the AI SDK: npm install ai zod && node make.mjs
import { writeFileSync } from "node:fs";
import { convertToModelMessages, readUIMessageStream, stepCountIs, streamText, tool } from "ai";
import { convertArrayToReadableStream, MockLanguageModelV3 } from "ai/test";
import { z } from "zod";

const prompt = "Refund order 7, café included.";
const call = (toolCallId, toolName, input) => (
  { type: "tool-call", toolCallId, toolName, input: JSON.stringify(input) }
);
const turns = [
  [call("c1", "look_up", { order: 7 })],
  [call("c2", "refund", { order: 7, cents: 500 }), call("c3", "refund", { order: 9, cents: 100 })],
  [call("c4", "refund", { order: 7, cents: 500 })],
  ["start", "delta", "end"].map((at) => ({ type: `text-${at}`, id: "t", delta: "It is refunded." })),
];
const model = new MockLanguageModelV3({
  doStream: async () => {
    const parts = turns.shift();
    const finishReason = { unified: turns.length ? "tool-calls" : "stop" };
    const finish = { type: "finish", finishReason, usage: { inputTokens: {}, outputTokens: {} } };
    return { stream: convertArrayToReadableStream([...parts, finish]) };
  },
});
const tools = {
  look_up: tool({
    inputSchema: z.object({ order: z.number() }),
    execute: async ({ order }) => ({ order, cents: 500 }),
  }),
  refund: tool({
    inputSchema: z.object({ order: z.number(), cents: z.number() }),
    execute: async ({ order }) => {
      if (order !== 7) throw new Error("No such order.");
      return "Refunded.";
    },
  }),
};
const result = streamText({ model, tools, prompt, stopWhen: stepCountIs(9) });
const messages = [{ id: "u1", role: "user", parts: [{ type: "text", text: prompt }] }];
for await (const reply of readUIMessageStream({ stream: result.toUIMessageStream() })) {
  messages[1] = reply;
}
const save = (name, value) => writeFileSync(name, JSON.stringify(value, null, 1) + "\n");
save("use-chat.json", messages);
save("ai-sdk-model.json", await convertToModelMessages(messages));
