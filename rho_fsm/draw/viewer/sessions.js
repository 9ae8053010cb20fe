// The page's data, and what is chosen in it. The scripts are joined into one, this one first.
// Text from the trace reaches the page only as textContent or as an attribute's value.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, className, text = "", style = {}) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  Object.assign(made.style, style);
  return made;
}

// How a card's status is marked. Any other status is plain.
const TONES = new Map([
  ["failed", "bad"], ["interrupted", "bad"], ["not run", "bad"], ["timed out", "bad"], ["withheld", "bad"],
  ["refused", "held"], ["denied", "held"], ["expired", "held"],
  ["waiting", "open"], ["unfinished", "open"], ["not started", "open"],
]);

function readSession({ id, prompt, caller, rows, cards, violations, mentions }, number) {
  const session = { id, prompt, caller, number, mentions };
  session.cards = cards.map(([kind, label, start, end, status, took, facts, sections, children]) => (
    { kind, label, start, end, status, took, facts, sections, children, tone: TONES.get(status) }
  ));
  const origin = rows.find((row) => row[3] !== null)?.[3];
  let elapsed = 0, phaseBefore; // `elapsed` never decreases, even if the clock was set back.
  session.events = rows.map(([line, type, phase, time, summary, detail, card, delta], index) => {
    if (time !== null) elapsed = Math.max(elapsed, time - origin);
    if (index && rows[index - 1][2] !== phase) phaseBefore = rows[index - 1][2];
    return {
      session, index, line, type, phase, phaseBefore, time, elapsed, summary, detail, delta,
      card: session.cards[card], stands: undefined, violation: undefined,
    };
  });
  // In a filtered list, a card is represented by its last event, or by its first if it has no end.
  for (const card of session.cards) {
    const last = session.events[card.end];
    const own = last.card === card && card.tone !== "open" ? last : session.events[card.start];
    if (own.card === card) own.stands = card; // A call that never started has no event.
  }
  if (violations.length) {
    const lines = new Map(session.events.map((event) => [event.line, event]));
    for (const [line, name, what] of violations) lines.get(line).violation = `${name}: expected ${what}`;
  }
  session.timed = elapsed > 0 && rows.every((row) => row[3] !== null || row[1] === "torn_line");
  session.runs = session.cards.filter((card) => card.kind === "run");
  return session;
}

const sessions = data.sessions.map(readSession);
const sessionById = new Map(sessions.map((session) => [session.id, session]));
const allEvents = sessions.flatMap((session) => session.events);
allEvents.forEach((event, place) => (event.place = place));

const isCall = ({ stands }) => stands?.kind === "tool";
const isModel = ({ stands }) => stands?.kind === "model";
// The kinds of event that the list can be narrowed to. Each has a name, a title and a test.
const KINDS = [
  ["failed", "Failed calls", (event) => isCall(event) && event.stands.tone === "bad"],
  ["refused", "Refused", (event) => isCall(event) && event.stands.tone === "held"],
  ["errors", "Model errors", ({ stands }) =>
    ["model", "compaction"].includes(stands?.kind) && stands.tone === "bad"],
  ["failed-runs", "Failed runs", ({ stands }) => stands?.kind === "run" && stands.tone === "bad"],
  ["unfinished", "Unfinished", ({ stands }) => stands?.tone === "open" && stands.kind !== "turn"],
  ["violations", "Violations", (event) => event.violation],
  ["calls", "Tool calls", isCall],
  ["replies", "Model calls", isModel],
  ["approvals", "Approvals", ({ stands }) => stands?.kind === "approval"],
  ["prompts", "Prompts", ({ stands }) => stands?.kind === "prompt"],
];
const ofKind = new Map(KINDS.map(([name, , test]) => [name, allEvents.filter(test)]));

let chosen; // The selected event.
let session; // Its session, which the timeline shows.

function sessionName({ id, prompt, caller, number }) {
  const name = prompt || id || "no session id";
  return `${number + 1}. ${caller ? "sub-agent: " : ""}${name}`;
}
