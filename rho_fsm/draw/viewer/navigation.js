// Navigation: the selection, the keys, and the URL, which holds the position and the filter.

function choose(event) {
  const otherSession = event.session !== session;
  [chosen, session] = [event, event.session];
  if (otherSession) {
    byId("session").selectedIndex = session.number;
    byId("session").title = session.id ?? "";
    layOutTimeline();
    if (!filtering()) applyFilter();
  }
  showInList();
  showDetail();
  showInTimeline();
  lightPhase();
}

// A step replaces the place in the browser's history. A jump adds one, so that Back undoes it.
function stepTo(event) {
  if (!event || event === chosen) return;
  choose(event);
  showRowInWindow();
  savePlace();
}

function jumpTo(event) {
  if (!event) return;
  writePlace("replaceState");
  choose(event);
  if (listed[positionOf(event)] !== event) { // The filter hides it.
    filter = { text: "", kind: "" };
    applyFilter();
    showInList();
  }
  showRowInWindow();
  writePlace("pushState");
}

function setFilter(change, remembered) {
  if (remembered) writePlace("replaceState");
  filter = { ...filter, ...change };
  applyFilter();
  choose(listed[positionOf(chosen)] === chosen ? chosen : listed[0] ?? chosen);
  if (remembered) writePlace("pushState");
  else savePlace();
}

function writePlace(method) {
  const place = new URLSearchParams({ session: session.number + 1, event: chosen.index + 1 });
  if (filter.text) place.set("find", filter.text);
  if (filter.kind) place.set("only", filter.kind);
  if (location.hash !== `#${place}`) history[method](null, "", `#${place}`);
}

// Browsers limit how often the address may change, so after a burst it is written twice a second.
let writesLeft = 60, writeIsDue = false;
function savePlace() {
  writeIsDue = writesLeft === 0;
  if (writeIsDue) return;
  writesLeft--;
  writePlace("replaceState");
}
setInterval(() => {
  writesLeft = Math.min(writesLeft + 1, 60);
  if (writeIsDue) savePlace();
}, 500);

function readPlace() {
  const place = new URLSearchParams(location.hash.slice(1)), kind = place.get("only");
  const { events } = sessions[place.get("session") - 1] ?? sessions[0];
  filter = { text: place.get("find") ?? "", kind: ofKind.has(kind) ? kind : "" };
  choose(events[place.get("event") - 1] ?? events[0]);
  applyFilter();
  showInList();
  if (place.has("event")) showRowInWindow();
  byId("session").selectedIndex = session.number;
}

// The first `wanted` event at least `steps` away in the list, or else the last in that direction.
function along(steps, wanted = () => true) {
  const direction = Math.sign(steps);
  let position = positionOf(chosen);
  if (direction > 0 && listed[position] !== chosen) position--;
  position = clamp(position + steps, 0, listed.length - 1);
  while (listed[position + direction] && !wanted(listed[position])) position += direction;
  return listed[position];
}

// The next event of a kind in any session, wrapping around at the end.
function nextOf(kind, direction) {
  const events = ofKind.get(kind);
  let position = positionOf(chosen, events);
  if (direction < 0) position--;
  else if (events[position] === chosen) position++;
  return events.at(position % events.length);
}

const notDelta = ({ type }) => !type.endsWith("_update");
const startsTurn = ({ type }) => type === "turn_start";
const screenful = () => Math.max(Math.floor(byId("events").clientHeight / ROW), 1);
const showSession = (number) => jumpTo(sessions.at(number % sessions.length).events[0]);
const KEYS = new Map([
  ["ArrowDown j", () => stepTo(along(1))],
  ["ArrowUp k", () => stepTo(along(-1))],
  ["ArrowRight l", () => stepTo(along(1, notDelta))],
  ["ArrowLeft h", () => stepTo(along(-1, notDelta))],
  ["]", () => stepTo(along(1, startsTurn))],
  ["[", () => stepTo(along(-1, startsTurn))],
  ["t", () => stepTo(along(1, isCall))],
  ["T", () => stepTo(along(-1, isCall))],
  ["m", () => stepTo(along(1, isModel))],
  ["M", () => stepTo(along(-1, isModel))],
  ["PageDown", () => stepTo(along(screenful()))],
  ["PageUp", () => stepTo(along(-screenful()))],
  ["Home", () => stepTo(listed[0])],
  ["End", () => stepTo(listed.at(-1))],
  ["f", () => jumpTo(nextOf("failed", 1))],
  ["F", () => jumpTo(nextOf("failed", -1))],
  ["v", () => jumpTo(nextOf("violations", 1))],
  ["V", () => jumpTo(nextOf("violations", -1))],
  ["s", () => showSession(session.number + 1)],
  ["S", () => showSession(session.number - 1)],
  ["/", () => byId("search").select()],
  ["+ =", () => zoom(0.5)],
  ["-", () => zoom(2)],
  ["r", frameRun],
  ["a", frameAll],
  ["x", switchAxis],
].flatMap(([keys, action]) => keys.split(" ").map((key) => [key, action])));

function actionOf({ key, target }) {
  const inPane = byId("detail").contains(target);
  if (key === "Escape") {
    return () => {
      if (!inPane) setFilter({ text: "", kind: "" }, true);
      byId("events").focus();
    };
  }
  if (target === byId("search")) {
    return key === "Enter" || key === "ArrowDown" ? () => byId("events").focus() : undefined;
  }
  if (key === "Enter" && (target === byId("events") || target === document.body)) {
    return () => byId("detail").focus();
  }
  // In the pane and the picker, named keys such as ArrowDown keep their default behaviour.
  return (inPane || target === byId("session")) && key.length > 1 ? undefined : KEYS.get(key);
}

document.onkeydown = (press) => {
  const shortcut = press.metaKey || press.ctrlKey !== press.altKey; // Both at once are AltGr.
  const action = shortcut || press.isComposing ? undefined : actionOf(press);
  if (!action) return;
  press.preventDefault();
  action();
};
byId("search").oninput = ({ target }) => setFilter({ text: target.value }, false);
byId("session").onchange = ({ target }) => showSession(target.selectedIndex);
byId("verdict").onclick = KEYS.get("v");
byId("failed-runs").onclick = () => jumpTo(nextOf("failed-runs", 1));
byId("failures").onclick = KEYS.get("f");
window.onpopstate = readPlace;
window.onpageshow = () => (byId("session").selectedIndex = session.number);
window.onresize = () => {
  showInList();
  setView(...view);
};

function drawHeader() {
  document.title = `${data.title} \u2013 rho-fsm`;
  byId("title").textContent = data.title;
  byId("notes").textContent = data.notes.join(" ");
  const troubles = [
    ["failed-runs", "failed-runs", "failed run"], ["failures", "failed", "failed call"],
    ["verdict", "violations", "violation"],
  ];
  const marks = sessions.map(({ events }) => [count(events.length, "event")]);
  for (const [id, kind, noun] of troubles) {
    const found = ofKind.get(kind), perSession = new Map();
    byId(id).textContent = found.length ? count(found.length, noun) : `No ${noun}s`;
    byId(id).disabled = !found.length;
    for (const event of found) perSession.set(event.session, (perSession.get(event.session) ?? 0) + 1);
    for (const [{ number }, n] of perSession) marks[number].push(count(n, noun));
  }
  byId("failed-runs").hidden = byId("failed-runs").disabled;
  byId("session").hidden = sessions.length === 1;
  for (const each of sessions) {
    const id = each.prompt && each.id ? [each.id.slice(0, 8)] : [];
    byId("session").append(new Option(`${sessionName(each)} (${[...marks[each.number], ...id].join(", ")})`));
  }
}

drawHeader();
drawKinds();
drawLifecycle();
readPlace();
