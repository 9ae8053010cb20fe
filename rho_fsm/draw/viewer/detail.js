// The detail pane: the card that the chosen event belongs to, and then the event itself.

const TITLES = {
  tool: "Tool call", approval: "Request", model: "Model call", wait: "Wait", compaction: "Compaction",
  run: "Run", turn: "Turn",
};

// JSON is indented as text. Parsing it would round its numbers and reorder its keys.
function indented(json, breakLines) {
  if (json.includes("\n[... cut from ")) return json; // The cut may have left a quote unmatched.
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(clamp(depth, 0, 40));
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token[0] === '"') {
      return breakLines ? token.replace(/\\./g, (pair) => (pair === "\\n" ? pair + newline() + "  " : pair)) : token;
    }
    if (token === "{" || token === "[") return depth++, token + newline();
    if (token === "}" || token === "]") return depth--, newline() + token;
    return token === "," ? token + newline() : token === ":" ? ": " : token.trim();
  });
}

function section([title, text, style]) {
  const made = element("section", style);
  made.append(element("h3", "", title), element("pre", "", style === "json" ? indented(text, true) : text));
  return made;
}

function factList(facts) {
  const list = element("dl", "");
  for (const [name, value] of facts) {
    list.append(element("dt", "", name));
    list.appendChild(element("dd", "")).append(value);
  }
  return list;
}

function link(text, event) {
  return Object.assign(element("button", "link", text), { onclick: () => jumpTo(event) });
}

function replySoFar() {
  const texts = { thinking: [], text: [] };
  for (let index = chosen.index; index >= 0; index--) {
    const { type, delta, detail } = session.events[index];
    if (type === "message_start") break;
    if (delta) texts[delta].push(detail);
  }
  const [thinking, text] = [texts.thinking, texts.text].map((pieces) => pieces.reverse().join(""));
  const sections = [["Thinking so far", thinking, "thinking"], ["Reply so far", text, "text"]];
  return sections.filter(([, content]) => content);
}

function cardParts(card) {
  const facts = [];
  if (card.status) facts.push(["Status", element("span", `status ${card.tone ?? ""}`, card.status)]);
  if (card.took) facts.push(["Duration", card.took]);
  facts.push(...card.facts);
  for (const child of card.children.map((id) => sessionById.get(id))) {
    facts.push(["Sub-agent", link(sessionName(child), child.events[0])]);
  }
  const title = card.kind === "run" || card.kind === "turn" ? card.label : `${TITLES[card.kind]}: ${card.label}`;
  return card.kind in TITLES ? [element("h2", "", title), factList(facts)] : [];
}

function showDetail() {
  const { card, line, type, time } = chosen, parts = card ? cardParts(card) : [];
  const sections = (chosen.delta ? replySoFar() : card?.sections ?? []).map(section);
  // Where a rule has stopped a call, its state comes first, because it is the reason.
  const isRuled = card?.facts.some(([name]) => name.endsWith("by the rule"));
  parts.push(...(isRuled ? [...ruleParts(), ...sections] : [...sections, ...ruleParts()]));
  if (!chosen.delta) {
    const raw = Object.assign(section(["Event", indented(chosen.detail), "text"]), { id: "raw" });
    parts.push(raw);
  }
  if (session.caller) {
    const [parent, index] = session.caller, { events } = sessionById.get(parent);
    parts.unshift(factList([["Called by", link(events[index].card.label, events[index])]]));
  }
  const clock = time === null ? "" : `, ${new Date(Math.round(time * 1000)).toISOString().replace("T", " ")}`;
  byId("heading").textContent = `Line ${line}: ${type}`;
  byId("when").textContent = ((session.timed ? `, at ${seconds(chosen.elapsed)}` : "") + clock).slice(2);
  byId("violation").hidden = !chosen.violation;
  byId("violation").textContent = chosen.violation ?? "";
  byId("detail").replaceChildren(...parts);
  byId("detail").scrollTop = 0;
}
