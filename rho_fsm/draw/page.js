"use strict";
// Text from the trace reaches the page only as textContent or as an attribute's value.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROW = 24, LANE = 22, TOOL_LANES = 32;
const SPAN_KINDS = { // Each one's lane, and the phase whose colour it has.
  run: [1, "idle"], turn: [2, "turn_start"], model: [3, "streaming"], wait: [3, "retrying"],
  compaction: [3, "compacting"], tool: [4, "tools_running"], approval: [4, "retrying"],
};

let session; // The one shown, as `prepare` gives it.
let at = 0; // The index of the chosen event.
let byTime = true;
let view; // The part of the timeline's axis that is shown: [from, to].
let followsRun = true;

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, className, text = "", style = {}) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  Object.assign(made.style, style);
  return made;
}

function prepare(number) {
  const { rows, spans, violations } = data.sessions[number];
  const wrong = new Map(violations.map(([line, name, what]) => [line, `${name}: expected ${what}`]));
  const origin = rows[0][3];
  let latest = 0; // A clock can be set back, and an axis cannot.
  const events = rows.map(([line, type, phase, time, summary, detail]) => {
    latest = Math.max(latest, time - origin);
    return { line, type, phase, summary, detail, time: latest, violation: wrong.get(line) };
  });
  const busyUntil = [];
  const placed = spans.map(([kind, label, start, end, failed]) => {
    let [lane, phase] = SPAN_KINDS[kind];
    end ??= events.length - 1;
    if (lane === SPAN_KINDS.tool[0]) {
      let free = busyUntil.findIndex((until) => until <= start);
      if (free < 0) free = Math.min(busyUntil.length, TOOL_LANES - 1);
      busyUntil[free] = end;
      lane += free;
    }
    return { kind, label, start, end, failed, lane, color: data.phases[phase] };
  });
  return {
    number, events, spans: placed,
    runs: placed.filter((span) => span.kind === "run"),
    lanes: SPAN_KINDS.tool[0] + Math.max(busyUntil.length, 1),
    timed: latest > 0 && rows.every((row) => row[3] !== null),
  };
}

// The lifecycle: phases around an ellipse, so that no transition crosses a phase.

function svg(tag, attributes, parent = byId("lifecycle")) {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

function drawLifecycle() {
  const names = Object.keys(data.phases), [width, height] = [108, 28];
  const centre = (name) => {
    const angle = Math.PI * (1 + (2 * names.indexOf(name) + 1) / names.length);
    return [300 + 260 * Math.cos(angle), 125 + 112 * Math.sin(angle)];
  };
  const border = ([x, y], [toX, toY]) => {
    const part = Math.min((width / 2 + 3) / Math.abs(toX - x), (height / 2 + 3) / Math.abs(toY - y));
    return [x + (toX - x) * part, y + (toY - y) * part];
  };
  for (const [source, target, guard] of data.edges) {
    const [a, b] = [centre(source), centre(target)];
    const bend = 12 / Math.hypot(b[0] - a[0], b[1] - a[1]);
    const via = [(a[0] + b[0]) / 2 - (b[1] - a[1]) * bend, (a[1] + b[1]) / 2 + (b[0] - a[0]) * bend];
    const d = `M${border(a, via)} Q${via} ${border(b, via)}`;
    const edge = svg("path", { d, class: "edge", "data-edge": `${source} ${target}` });
    svg("title", {}, edge).textContent = guard;
  }
  for (const name of names) {
    const phase = svg("g", { class: "phase", transform: `translate(${centre(name)})` });
    phase.style.setProperty("--color", data.phases[name]);
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 7 }, phase);
    svg("text", {}, phase).textContent = name;
  }
}

function lightPhase() {
  const { phase } = session.events[at];
  const before = session.events[seek(-1, (event) => event.phase !== phase)].phase;
  for (const node of document.querySelectorAll(".phase")) {
    node.classList.toggle("lit", node.textContent === phase);
  }
  for (const edge of document.querySelectorAll(".edge")) {
    edge.classList.toggle("taken", edge.dataset.edge === `${before} ${phase}`);
  }
}

// The timeline.

const timed = () => byTime && session.timed;
const place = (index) => (timed() ? session.events[index].time : index);
const pixel = (index, width) => ((place(index) - view[0]) / (view[1] - view[0])) * width;
const seconds = (time) => (time < 1 ? `${+(time * 1000).toFixed(2)} ms` : `${+time.toFixed(4)} s`);

function frame(first, last) {
  const margin = Math.max(place(last) - place(first), 1e-3) * 0.01;
  setView(place(first) - margin, place(last) + margin);
}

function frameRun() {
  const run = session.runs.findLast((span) => span.start <= at);
  const next = session.runs.find((span) => span.start > at);
  followsRun = true;
  if (run && at <= run.end) frame(run.start, run.end);
  else frame(run?.start ?? 0, next?.start ?? session.events.length - 1);
}

function frameAll() {
  followsRun = false;
  frame(0, session.events.length - 1);
}

function zoom(factor, centre = place(at)) {
  const size = (view[1] - view[0]) * factor;
  if (size >= place(session.events.length - 1)) return frameAll();
  if (size < (timed() ? 1e-4 : 4)) return;
  followsRun = false;
  setView(centre - (centre - view[0]) * factor, centre + (view[1] - centre) * factor);
}

function ticks(width) {
  const rough = ((view[1] - view[0]) * 110) / width, power = 10 ** Math.floor(Math.log10(rough));
  const round = [1, 2, 5, 10].find((n) => n * power >= rough) * power;
  const step = timed() ? round : Math.max(round, 1), made = [];
  for (let n = Math.max(Math.ceil(view[0] / step), 0); n * step < view[1]; n++) {
    const left = `${((n * step - view[0]) / (view[1] - view[0])) * width}px`;
    made.push(element("div", "tick", timed() ? seconds(n * step) : n * step, { left }));
  }
  return made;
}

function setView(from, to) {
  view = [from, to];
  const width = Math.max(byId("plot").clientWidth, 1), parts = ticks(width), drawnTo = [];
  for (const span of session.spans) {
    const left = Math.max(pixel(span.start, width), -4);
    const right = Math.min(pixel(span.end, width), width + 4);
    // Of the spans that share a few pixels, one stands for all.
    if (right < 0 || left > width || right < (drawnTo[span.lane] ?? -1)) continue;
    const size = Math.max(right - left - 1, 2);
    drawnTo[span.lane] = left + size + 1;
    const bar = element("div", `span ${span.kind}`, size > 24 ? span.label : "", {
      left: `${left}px`, width: `${size}px`, top: `${span.lane * LANE}px`,
      backgroundColor: span.color,
    });
    const took = session.events[span.end].time - session.events[span.start].time;
    bar.title = span.label + (span.failed ? ", failed" : "") + (session.timed ? `, ${seconds(took)}` : "");
    bar.classList.toggle("failed", span.failed);
    bar.dataset.index = span.start;
    parts.push(bar);
  }
  let markedTo = -1;
  session.events.forEach((event, index) => {
    const left = event.violation ? pixel(index, width) : -1;
    if (left <= markedTo || left > width) return;
    markedTo = left + 3;
    const mark = element("div", "mark", "", { left: `${left}px` });
    mark.title = event.violation;
    mark.dataset.index = index;
    parts.push(mark);
  });
  byId("spans").replaceChildren(...parts);
  byId("axis").textContent = timed() ? "By time" : "By event";
  moveCursor();
}

function moveCursor() {
  byId("cursor").style.left = `${pixel(at, byId("plot").clientWidth)}px`;
}

function underPointer({ clientX }) {
  const { left, width } = byId("plot").getBoundingClientRect();
  return view[0] + ((clientX - left) / width) * (view[1] - view[0]);
}

function switchAxis() {
  byTime = !byTime;
  frameRun();
}

// The events. Only the rows in sight exist.

function drawRows() {
  const { scrollTop, clientHeight } = byId("events");
  const first = Math.floor(scrollTop / ROW), last = Math.ceil((scrollTop + clientHeight) / ROW);
  const rows = session.events.slice(first, last + 1).map((event, offset) => {
    const index = first + offset;
    const row = element("div", event.violation ? "row bad" : "row", "", {
      top: `${index * ROW}px`, borderColor: data.phases[event.phase],
    });
    Object.assign(row, { id: `row-${index}`, role: "option", ariaSelected: index === at });
    row.onclick = () => choose(index);
    const said = event.violation ? `\u2717 ${event.violation}` : event.summary;
    row.append(...[event.line, event.type, said].map((text) => element("span", "", text)));
    return row;
  });
  byId("rows").replaceChildren(...rows);
  byId("events").setAttribute("aria-activedescendant", `row-${at}`);
}

function detail(event) {
  if (event.type === "message_update") {
    const start = seek(-1, ({ type }) => type === "message_start");
    const deltas = session.events.slice(start, at + 1).filter(({ type }) => type === event.type);
    return deltas.map((delta) => delta.detail).join("");
  }
  try {
    return JSON.stringify(JSON.parse(event.detail), null, 2);
  } catch {
    return event.detail; // Its middle was cut out.
  }
}

// The index of the nearest such event in that direction, or else of the last one there.
function seek(direction, wanted) {
  let index = at;
  while (session.events[index + direction]) {
    index += direction;
    if (wanted(session.events[index])) break;
  }
  return index;
}

function choose(index) {
  at = clamp(index, 0, session.events.length - 1);
  const event = session.events[at], list = byId("events");
  list.scrollTop = clamp(list.scrollTop, (at + 3) * ROW - list.clientHeight, (at - 2) * ROW);
  drawRows();
  lightPhase();
  const what = event.type === "message_update" ? "the reply so far" : event.type;
  const when = session.timed ? `, at ${seconds(event.time)}` : "";
  byId("heading").textContent = `Line ${event.line}${when}: ${what}`;
  byId("violation").hidden = !event.violation;
  byId("violation").textContent = event.violation ?? "";
  byId("detail").textContent = detail(event);
  const half = view && (view[1] - view[0]) / 2;
  if (view && view[0] <= place(at) && place(at) <= view[1]) moveCursor();
  else if (followsRun) frameRun();
  else setView(place(at) - half, place(at) + half);
}

function showSession(number) {
  session = prepare(number);
  [view, followsRun] = [undefined, true];
  byId("session").selectedIndex = number;
  byId("size").textContent =
    `${count(session.events.length, "event")} in ${count(session.runs.length, "run")}`;
  byId("rows").style.height = `${session.events.length * ROW}px`;
  byId("plot").style.height = `${session.lanes * LANE}px`;
  byId("axis").disabled = !session.timed;
  choose(0);
}

function nextViolation() {
  let index = session.events.findIndex((event, each) => each > at && event.violation);
  if (index < 0) {
    const wrong = [...data.sessions.keys()].filter((n) => data.sessions[n].violations.length);
    if (!wrong.length) return;
    showSession(wrong.find((n) => n > session.number) ?? wrong[0]);
    index = session.events.findIndex((event) => event.violation);
  }
  choose(index);
}

const notDelta = ({ type }) => !type.endsWith("_update");
const startsTurn = ({ type }) => type === "turn_start";
const screenful = () => Math.floor(byId("events").clientHeight / ROW);
const KEYS = new Map([
  ["ArrowDown j", () => choose(at + 1)],
  ["ArrowUp k", () => choose(at - 1)],
  ["ArrowRight l", () => choose(seek(1, notDelta))],
  ["ArrowLeft h", () => choose(seek(-1, notDelta))],
  ["]", () => choose(seek(1, startsTurn))],
  ["[", () => choose(seek(-1, startsTurn))],
  ["PageDown", () => choose(at + screenful())],
  ["PageUp", () => choose(at - screenful())],
  ["Home", () => choose(0)],
  ["End", () => choose(Infinity)],
  ["v", nextViolation],
  ["s", () => showSession((session.number + 1) % data.sessions.length)],
  ["+ =", () => zoom(0.5)],
  ["-", () => zoom(2)],
  ["r", frameRun],
  ["a", frameAll],
  ["x", switchAxis],
].flatMap(([keys, action]) => keys.split(" ").map((key) => [key, action])));

document.onkeydown = (event) => {
  const shortcut = event.metaKey || event.ctrlKey !== event.altKey; // Both at once are AltGr.
  if (shortcut || event.target === byId("session") || !KEYS.has(event.key)) return;
  event.preventDefault();
  KEYS.get(event.key)();
};
byId("plot").onclick = (event) => {
  const wanted = underPointer(event);
  const nearest = session.events.findLastIndex((_, index) => place(index) <= wanted);
  choose(Number(event.target.dataset.index ?? nearest));
};
byId("plot").onwheel = (event) => {
  event.preventDefault();
  const shift = (event.deltaX / byId("plot").clientWidth) * (view[1] - view[0]);
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) setView(view[0] + shift, view[1] + shift);
  else zoom(2 ** clamp(event.deltaY / 200, -1, 1), underPointer(event));
};
byId("session").onchange = ({ target }) => {
  showSession(target.selectedIndex);
  byId("events").focus();
};
byId("events").onscroll = drawRows;
byId("verdict").onclick = nextViolation;
byId("zoom-run").onclick = frameRun;
byId("zoom-all").onclick = frameAll;
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("axis").onclick = switchAxis;
window.onresize = () => {
  drawRows();
  setView(...view);
};

const violations = data.sessions.reduce((sum, each) => sum + each.violations.length, 0);
document.title = `${data.title} \u2013 rho-fsm`;
byId("title").textContent = data.title;
byId("verdict").textContent = violations ? count(violations, "violation") : "No violations";
byId("verdict").classList.toggle("bad", violations > 0);
byId("verdict").disabled = !violations;
byId("names").textContent = "\nruns\nturns\nmodel\ntools";
byId("session").hidden = data.sessions.length === 1;
for (const { id, violations: own } of data.sessions) {
  const mark = own.length ? ` (${count(own.length, "violation")})` : "";
  byId("session").append(new Option((id ?? "no session id") + mark));
}
drawLifecycle();
showSession(0);
