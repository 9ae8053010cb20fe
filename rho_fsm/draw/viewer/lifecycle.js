// The lifecycle: phases around an ellipse, so that no transition crosses a phase.

function svg(tag, attributes, parent = byId("lifecycle")) {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

function drawLifecycle() {
  const names = Object.keys(data.phases), [width, height] = [126, 30];
  const centre = (name) => {
    const angle = Math.PI * (1 + (2 * names.indexOf(name) + 1) / names.length);
    return [300 + 256 * Math.cos(angle), 125 + 112 * Math.sin(angle)];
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
  const { phase, phaseBefore } = chosen;
  for (const node of document.querySelectorAll(".phase")) {
    node.classList.toggle("lit", node.textContent === phase);
  }
  for (const edge of document.querySelectorAll(".edge")) {
    edge.classList.toggle("taken", edge.dataset.edge === `${phaseBefore} ${phase}`);
  }
}
