// The side panel: the model's summary, a search's results, or one node. Strings only ever become text nodes.

const MOST_LISTED = 100;
const MOST_COSTLY = 12;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.map((child) => (child instanceof Node ? child : printable(child))));
  return made;
}

const note = (text) => element("p", { className: "faint" }, text);
const link = (text, onclick) => element("button", { className: "link", onclick }, text);
const titleOf = (node) => [node.operator, node.names.at(-1)].filter(Boolean).join(" ");
const linkTo = (node) => link(titleOf(node), () => select(node, true));

function section(heading, rows) {
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  const more = rows.length > MOST_LISTED ? [note(`and ${rows.length - MOST_LISTED} more`)] : [];
  const table = element("table", {}, ...rows.slice(0, MOST_LISTED).map(row));
  return rows.length ? [element("h3", {}, heading), table, ...more] : [];
}

function costOf(node, metric) {
  const amount = node.totals[metric];
  if (!amount) return METRICS[metric].own(node) === null ? "unknown" : "";
  return `${METRICS[metric].text(amount)}, ${((100 * amount) / total(root, metric)).toFixed(1)}%`;
}

function summary() {
  const { cost, pulsed } = report;
  const sizes = Object.entries(report.sizes).map(([name, value]) => `${name}=${value}`);
  const costly = view.level.drawn.filter((node) => node.totals[view.metric]);
  costly.sort((a, b) => b.totals[view.metric] - a.totals[view.metric]);
  const delays = (found) => `${found.pulse} at a time, delay ${Object.values(found.delays).join(", ")}`;
  const streaming = Object.entries(pulsed ? { [pulsed.symbol]: pulsed } : report.streaming);
  return [
    element("h2", {}, `${view.level.drawn.length} nodes, ${report.stage}`),
    note("Drag or scroll to move, and pinch or Ctrl-scroll to zoom. Click a node; double-click ▸ to look inside."),
    element("div", { className: "legend" }),
    ...section("Inputs", Object.entries(report.inputs)),
    ...section("Outputs", Object.entries(report.outputs)),
    ...section("Cost", [
      ...(METRICS.time ? [["time in kernels", duration(total(root, "time"))]] : []),
      ["flops", rounded(cost.flops) + (cost.unknown.length ? " or more" : "")],
      ["parameters", rounded(cost.parameters)],
      ["activations", `${rounded(cost.peak_activation_bytes)}B`],
      ...(cost.state_bytes ? [["state", `${rounded(cost.state_bytes)}B`]] : []),
    ]),
    ...(sizes.length ? [note(`at ${sizes.join(", ")}`)] : []),
    ...section(`Most ${view.metric}`, costly.slice(0, MOST_COSTLY).map((n) => [linkTo(n), costOf(n, view.metric)])),
    ...section("Streaming", streaming.map(([symbol, found]) => [found.refusal ?? `along ${symbol}, ${delays(found)}`])),
    ...section("State", Object.entries(report.states)),
    ...section("Runs in NumPy", report.host_ops.map((name) => [name])),
  ];
}

function results(matches) {
  const rows = [...matches].map((node) => [linkTo(node), costOf(node, view.metric)]);
  return [element("h2", {}, `${rows.length} found`), note("Enter goes to the next."), ...section("Nodes", rows)];
}

function details(node) {
  const isSymbolic = node.flops_formula && node.flops_formula !== String(node.flops);
  const families = [...(node.families ?? []), ...(node.is_canonic === false ? ["(not canonic)"] : [])];
  const costs = Object.keys(METRICS).map((metric) => [metric, costOf(node, metric)]);
  return [
    element("p", {}, link(view.matches ? "← Results" : "← Summary", () => select(null))),
    element("h2", {}, node.operator),
    ...node.info.split("; ").map(note),
    ...section("Families", families.map((name) => [name])),
    ...section("In the file", node.names.map((name) => [name])),
    ...section("Facts", node.facts.map((fact) => [fact])),
    ...section("Cost", [...costs, ["formula", isSymbolic && node.flops_formula]].filter(([, text]) => text)),
    ...section("Inside", node.bodies.map((body) => [link(body.label, () => enter(body)), `${body.drawn.length} nodes`])),
    ...section("Reads", node.sources.map((source, i) => [linkTo(source), source.facts[node.inputs[i][1]]])),
    ...section("Read by", node.readers.map((reader) => [linkTo(reader)])),
  ];
}

function showPanel() {
  const panel = document.getElementById("panel");
  panel.replaceChildren(...(view.selected ? details(view.selected) : view.matches ? results(view.matches) : summary()));
  panel.scrollTop = 0;
  const trail = [];
  for (let level = view.level; level; level = level.owner?.level) {
    const label = level.owner ? `${level.owner.operator} ${level.label}` : level.label;
    trail.unshift(...(level === view.level ? [label] : [link(label, enter.bind(null, level)), " / "]));
  }
  document.getElementById("trail").replaceChildren(element("span", {}, ...trail));
  redraw();
}
