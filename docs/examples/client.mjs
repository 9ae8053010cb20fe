// Submits, steers and cancels. Usage: node client.mjs rho-fsm serve --model PREFIX:NAME
import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { createInterface } from "node:readline";

const [command, ...options] = process.argv.slice(2);
const server = spawn(command, options, { stdio: ["pipe", "pipe", "inherit"] });
const frames = new EventEmitter();
let lastId = 0;

createInterface({ input: server.stdout }).on("line", (line) => {
  const frame = JSON.parse(line);
  frames.emit("reply_to" in frame ? `reply ${frame.reply_to}` : `on ${frame.type}`, frame);
});

async function ask(type, fields = {}) {
  const id = ++lastId;
  server.stdin.write(JSON.stringify({ v: 1, id, session: "root", type, ...fields }) + "\n");
  const [reply] = await once(frames, `reply ${id}`);
  if (reply.type === "error") throw new Error(reply.message);
  return reply;
}

frames.on("on message_end", ({ message }) => console.log(message.role, message.content));

const steer = () => ask("interrupt", { content: "Make it rhyme." });
frames.once("on message_update", () => steer().then(() => console.log("steered")));
console.log("first run:", (await ask("submit", { text: "Write a poem." })).stop_reason);

frames.once("on message_update", () => ask("cancel"));
console.log("second run:", (await ask("submit", { text: "Write an epic." })).stop_reason);
server.stdin.end();
