// Shows each rule's state after the chosen event.

const MOST_MACHINES = 5; // Shown per rule, starting with the most recently consulted.

// For each rule, its machines by key, with the one that was mentioned last at the end.
function machinesAt(index) {
  const machines = data.rules.map(() => new Map());
  for (const [row, rule, key, values, state, mayEnd] of session.mentions) {
    if (row > index) break;
    if (key === null) {
      machines[rule].clear();
      continue;
    }
    const before = machines[rule].get(key)?.state ?? data.rules[rule][2];
    machines[rule].delete(key);
    machines[rule].set(key, { values, state, mayEnd, from: row === index && before !== state && before });
  }
  return machines;
}

function machineLine({ values, state, mayEnd, from }) {
  const line = element("div", "", values ? `${values}: ` : "");
  line.append(from ? element("mark", "", `${from} → ${state}`) : state);
  if (!mayEnd) line.append(" ", element("span", "status held", "(the run may not end)"));
  return line;
}

function ruleParts() {
  if (!session.mentions) return [];
  const facts = machinesAt(chosen.index).map((machines, rule) => {
    const [name, keyed, state, mayEnd] = data.rules[rule], lines = element("div", "");
    const all = machines.size ? [...machines.values()] : [{ values: keyed ? "all" : "", state, mayEnd }];
    lines.append(...all.slice(-MOST_MACHINES).reverse().map(machineLine));
    if (all.length > MOST_MACHINES) lines.append(element("div", "", `and ${all.length - MOST_MACHINES} more`));
    return [name, lines];
  });
  const made = Object.assign(element("section", ""), { id: "rules" });
  made.append(element("h3", "", "Rules after this event"), factList(facts));
  return [made];
}
