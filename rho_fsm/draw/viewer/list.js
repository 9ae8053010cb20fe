// The list of events: those of the chosen session or, with a filter, the matches in all sessions.
// Only the visible rows are in the DOM.

const ROW = 24;

let filter = { text: "", kind: "" };
let listed = [];

const filtering = () => Boolean(filter.text.trim() || filter.kind);

// Each word or "quoted phrase" must occur, and each -word must not. Case is ignored.
function readTerms(text) {
  return [...text.matchAll(/(-(?=\S))?(?:"([^"]+)"(?!\S)|(\S+))/g)].map(([, minus, phrase, word]) => {
    const plain = phrase ?? word, inJson = JSON.stringify(plain).slice(1, -1);
    const forms = [plain, inJson].map((form) => form.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    return { wanted: !minus, pattern: new RegExp(forms.join("|"), "i") };
  });
}

function holds(event, pattern) {
  if (pattern.test(event.type) || pattern.test(event.summary) || pattern.test(event.detail)) return true;
  const card = event.stands;
  if (!card) return pattern.test(event.violation ?? "");
  const inPair = ([, text]) => pattern.test(text);
  return pattern.test(card.status) || card.sections.some(inPair) || card.facts.some(inPair);
}

function applyFilter() {
  const terms = readTerms(filter.text), candidates = ofKind.get(filter.kind) ?? allEvents;
  const matches = (event) => terms.every(({ wanted, pattern }) => holds(event, pattern) === wanted);
  listed = filtering() ? candidates.filter(matches) : session.events;
  if (byId("search").value !== filter.text) byId("search").value = filter.text;
  for (const chip of byId("kinds").children) chip.ariaPressed = chip.value === filter.kind;
  byId("rows").style.height = `${listed.length * ROW}px`;
  byId("events").classList.toggle("mixed", filtering() && sessions.length > 1);
  byId("nothing").hidden = listed.length > 0;
  byId("size").textContent = filtering()
    ? `${listed.length.toLocaleString("en")} of ${count(allEvents.length, "event")}`
    : `${count(listed.length, "event")} in ${count(session.runs.length, "run")}`;
}

// The position in `events`, which are in order, of the first one that is not before `event`.
function positionOf(event, events = listed) {
  let [low, high] = [0, events.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (events[middle].place < event.place) low = middle + 1;
    else high = middle;
  }
  return low;
}

function drawRow(event, position) {
  const card = event.stands, tone = event.violation ? "wrong" : card?.tone ?? "";
  const row = element("div", `row ${tone}`, "", {
    top: `${position * ROW}px`, borderColor: data.phases[event.phase],
  });
  Object.assign(row, { id: `row-${event.place}`, role: "option", ariaSelected: event === chosen });
  Object.assign(row, { ariaPosInSet: position + 1, ariaSetSize: listed.length, event });
  const asCard = filter.kind && card && card.kind !== "prompt"; // A filtered list shows cards' labels.
  const outcome = card?.sections.find(([, , style]) => style === "error")?.[1].slice(0, 200);
  const said = asCard && card.tone ? [card.label, outcome].filter(Boolean).join(": ")
    : asCard && card.kind === "tool" ? card.label : event.summary;
  row.append(
    element("span", "line", event.line),
    element("span", "of", `#${event.session.number + 1}`),
    element("span", "type", event.type),
    element("span", "said", event.violation ? `\u2717 ${event.violation}` : said.replace(/\s/g, " ")),
    element("span", "took", [card?.tone && card.status, card?.took].filter(Boolean).join(" ")),
  );
  return row;
}

function drawRows() {
  const { scrollTop, clientHeight } = byId("events");
  const first = Math.floor(scrollTop / ROW), last = Math.ceil((scrollTop + clientHeight) / ROW);
  const rows = listed.slice(first, last + 1).map((event, offset) => drawRow(event, first + offset));
  byId("rows").replaceChildren(...rows);
  byId("events").setAttribute("aria-activedescendant", `row-${chosen.place}`);
}

function showInList() {
  const list = byId("events"), position = positionOf(chosen);
  const { scrollTop, clientHeight } = list;
  const nearest = clamp(scrollTop, (position + 3) * ROW - clientHeight, (position - 2) * ROW);
  const far = Math.abs(nearest - scrollTop) > 3 * ROW;
  list.scrollTop = far ? position * ROW - clientHeight / 2 : nearest;
  drawRows();
}

// In a small window the page itself scrolls, and the list may lie below its edge.
function showRowInWindow() {
  byId(`row-${chosen.place}`)?.scrollIntoView({ block: "nearest" });
}

function drawKinds() {
  const chips = [["", "All"], ...KINDS].flatMap(([name, title]) => {
    const found = ofKind.get(name);
    if (found && !found.length) return [];
    const chip = element("button", "chip", title);
    if (found) chip.append(" ", element("b", "", found.length.toLocaleString("en")));
    chip.value = name;
    chip.onclick = () => setFilter({ kind: filter.kind === name ? "" : name }, true);
    return [chip];
  });
  byId("kinds").replaceChildren(...chips);
}

byId("events").onscroll = drawRows;
byId("rows").onclick = ({ target }) => {
  const row = target.closest(".row");
  if (row) jumpTo(row.event);
};
