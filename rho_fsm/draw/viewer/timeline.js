// The timeline: a bar for each card of the chosen session, on a lane for its kind.

const LANE = 22;
const TOOL_LANES_HEIGHT = 240; // Tool lanes shrink to share this height, so that all stay visible.
const BARS = { // Each kind's lane, and the phase whose colour it has.
  run: [1, "idle"], turn: [2, "turn_start"], model: [3, "streaming"], wait: [3, "retrying"],
  compaction: [3, "compacting"], tool: [4, "tools_running"], approval: [4, "retrying"],
};
const FIRST_TOOL_LANE = BARS.tool[0];

let bars; // The session's cards that are drawn, the marked ones last so that they lie on top.
let toolLane; // The height of a lane of tools.
let byTime = true;
let view; // The part of the axis that is shown: [from, to].
let followsRun = true;

const timed = () => byTime && session.timed;
const place = (index) => (timed() ? session.events[index].elapsed : index);
const pixel = (index, width) => ((place(index) - view[0]) / (view[1] - view[0])) * width;
const seconds = (time) => (time < 1 ? `${+(time * 1000).toFixed(2)} ms` : `${+time.toFixed(4)} s`);

function layOutTimeline() {
  const busyUntil = [];
  bars = session.cards.filter((card) => card.kind in BARS).sort((a, b) => a.start - b.start);
  for (const card of bars) {
    card.lane = BARS[card.kind][0];
    if (card.lane !== FIRST_TOOL_LANE) continue;
    let free = busyUntil.findIndex((until) => until <= card.start);
    if (free < 0) free = busyUntil.length;
    busyUntil[free] = Math.max(card.end, card.start + 0.5);
    card.lane += free;
  }
  bars = [undefined, "open", "held", "bad"].flatMap((tone) => bars.filter((bar) => bar.tone === tone));
  const lanes = Math.max(busyUntil.length, 1);
  toolLane = clamp(Math.floor(TOOL_LANES_HEIGHT / lanes), 3, LANE);
  byId("plot").style.height = `${FIRST_TOOL_LANE * LANE + lanes * toolLane}px`;
  byId("axis").disabled = !session.timed;
  [view, followsRun] = [undefined, true];
}

function frame(first, last) {
  const margin = Math.max(place(last) - place(first), 1e-3) * 0.012;
  setView(place(first) - margin, place(last) + margin);
}

function frameRun() {
  const run = session.runs.findLast(({ start }) => start <= chosen.index);
  const next = session.runs.find(({ start }) => start > chosen.index);
  followsRun = true;
  if (run && chosen.index <= run.end) frame(run.start, run.end);
  else frame(run?.start ?? 0, next?.end ?? session.events.length - 1);
}

function frameAll() {
  followsRun = false;
  frame(0, session.events.length - 1);
}

function zoom(factor, centre = place(chosen.index)) {
  const size = (view[1] - view[0]) * factor;
  if (size >= place(session.events.length - 1)) return frameAll();
  if (size < (timed() ? 1e-4 : 4)) return;
  followsRun = false;
  setView(centre - (centre - view[0]) * factor, centre + (view[1] - centre) * factor);
}

function switchAxis() {
  byTime = !byTime;
  frameRun();
}

function ticks(width) {
  const rough = ((view[1] - view[0]) * 110) / width, power = 10 ** Math.floor(Math.log10(rough));
  const round = [1, 2, 5, 10].find((n) => n * power >= rough) * power;
  const step = timed() ? round : Math.max(round, 1), made = [];
  for (let n = Math.max(Math.ceil(view[0] / step), 0); n * step < view[1] - rough / 2; n++) {
    const left = `${((n * step - view[0]) / (view[1] - view[0])) * width}px`;
    made.push(element("div", "tick", timed() ? seconds(n * step) : n * step, { left }));
  }
  return made;
}

function drawBar(card, left, size) {
  const ofTool = card.lane >= FIRST_TOOL_LANE, lane = ofTool ? toolLane : LANE;
  const top = ofTool ? FIRST_TOOL_LANE * LANE + (card.lane - FIRST_TOOL_LANE) * lane : card.lane * LANE;
  const height = `${lane - (lane > 15 ? 3 : 1)}px`;
  const label = card.tone ? `${card.status}: ${card.label}` : card.label;
  const bar = element("button", `span ${card.kind} ${card.tone ?? ""}`, size > 24 && lane > 11 ? label : "", {
    left: `${left}px`, width: `${size}px`, top: `${top}px`, height, lineHeight: height,
  });
  bar.style.setProperty("--color", data.phases[BARS[card.kind][1]]);
  bar.title = bar.ariaLabel = [card.label, card.status, card.took].filter(Boolean).join(", ");
  return Object.assign(bar, { card, tabIndex: -1 });
}

function setView(from, to) {
  view = [from, to];
  const width = Math.max(byId("plot").clientWidth, 1), parts = ticks(width), drawnTo = new Map();
  for (const card of bars) {
    const left = Math.max(pixel(card.start, width), -4);
    const right = Math.min(pixel(card.end, width), width + 4);
    // Where bars of the same lane and tone overlap, draw only the first.
    const layer = card.lane + (card.tone ?? "");
    if (right < 0 || left > width || right < (drawnTo.get(layer) ?? -1)) continue;
    const size = Math.max(right - left - 1, card.tone ? 6 : 2);
    drawnTo.set(layer, left + size + 1);
    parts.push(drawBar(card, Math.min(left, width - Math.min(size, 6)), size));
  }
  let markedTo = -1;
  for (const event of ofKind.get("violations")) {
    const left = event.session === session ? pixel(event.index, width) : -1;
    if (left <= markedTo || left > width) continue;
    markedTo = left + 3;
    const mark = element("div", "mark", "", { left: `${left}px` });
    parts.push(Object.assign(mark, { title: event.violation, event }));
  }
  const hadFocus = byId("spans").contains(document.activeElement);
  byId("spans").replaceChildren(...parts);
  byId("axis").textContent = timed() ? "By time" : "By event";
  markChosenBar();
  if (hadFocus) byId("events").focus({ preventScroll: true });
}

function markChosenBar() {
  byId("cursor").style.left = `${pixel(chosen.index, byId("plot").clientWidth)}px`;
  for (const bar of byId("spans").children) {
    bar.classList.toggle("chosen", Boolean(bar.card) && bar.card === chosen.card);
  }
}

function showInTimeline() {
  const here = place(chosen.index), half = view && (view[1] - view[0]) / 2;
  if (view && view[0] <= here && here <= view[1]) markChosenBar();
  else if (followsRun) frameRun();
  else setView(here - half, here + half);
}

function underPointer({ clientX }) {
  const { left, width } = byId("plot").getBoundingClientRect();
  return view[0] + ((clientX - left) / width) * (view[1] - view[0]);
}

byId("plot").onclick = (click) => {
  const { card, event } = click.target, wanted = underPointer(click);
  const nearest = session.events.findLast(({ index }) => place(index) <= wanted);
  jumpTo(event ?? session.events[card?.start] ?? nearest ?? session.events[0]);
  byId("events").focus({ preventScroll: true });
};
byId("plot").onwheel = (wheel) => {
  const sideways = Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
  const pageScrolls = document.documentElement.scrollHeight > innerHeight;
  if (pageScrolls && !sideways && !wheel.ctrlKey) return;
  wheel.preventDefault();
  const shift = (wheel.deltaX / byId("plot").clientWidth) * (view[1] - view[0]);
  if (sideways) setView(view[0] + shift, view[1] + shift);
  else zoom(2 ** clamp(wheel.deltaY / 200, -1, 1), underPointer(wheel));
};
byId("zoom-run").onclick = frameRun;
byId("zoom-all").onclick = frameAll;
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("axis").onclick = switchAxis;
