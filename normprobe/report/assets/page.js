// The page is complete without this. It adds values on hover, the step picker, sorting and
// the theme switch. Names are the user's text, so they only ever go through textContent.
const tip = document.getElementById("tip");
const all = (root, selector) => [...root.querySelectorAll(selector)];
const MOST_TIP_ROWS = 10;

function element(parent, tag, attributes = {}, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

function dataOf(panel) {
  return (panel.data ??= JSON.parse(panel.querySelector("script").textContent));
}

function readable(value) {
  return value === "" ? "not measured" : value.replace("nan", "NaN").replace(/e\+?(-?)0?/, "e$1");
}

// Hover

function cellAt(data, x, y) {
  const column = Math.max(data.edges.findIndex((edge) => Math.min(x, 1) <= edge), 0);
  const row = Math.max(Math.min(Math.floor((1 - y) * data.rows.length), data.rows.length - 1), 0);
  return {
    heading: `${data.x} ${data.columns[column]} · ${data.y} ${data.rows[row]}`,
    rows: [{ label: data.value, value: data.cells[column].split(" ")[row] }],
    x: ((data.edges[column - 1] ?? 0) + data.edges[column]) / 2,
    y: 1 - (row + 0.5) / data.rows.length,
  };
}

function pointsAt(panel, data, x, y, box) {
  const drawn = all(panel, ".trace");
  const lines = data.traces.flatMap((trace, index) => {
    if (!trace.at) return [];
    const [at, values, points] = [trace.at, trace.values, trace.points].map((s) => s.split(" "));
    const line = at.map((where, i) => {
      const [px, py] = [points[2 * i] / SIDE, points[2 * i + 1] / SIDE];
      // Height counts a little, so that a spike one pixel wide can be picked.
      const away = Math.abs(px - x) * box.width + Math.abs(py - y) * box.height * 0.1;
      const [label, colour] = [trace.label || data.y, drawn[index].style.color];
      return { at: where, block: trace.blocks?.[i], value: values[i], x: px, y: py, away, label, colour };
    });
    return [line];
  });
  if (!lines.length) return null;
  const nearest = (points) => points.reduce((a, b) => (b.away < a.away ? b : a));
  const placeOf = ({ at, block }) => {
    if (block !== undefined) return `block ${block}`;
    return `${data.x} ${data.names[at] ?? (data.whole ? (+at).toLocaleString("en") : at)}`;
  };
  const first = nearest(lines.flat());
  const heading = placeOf(first);
  // A line that was thinned, or is of another depth, may have no point just here.
  const rows = lines
    .map((line) => line.find((point) => point.at === first.at) ?? nearest(line))
    .filter((p) => p.at === first.at || p.block !== undefined || Math.abs(p.x - first.x) < 0.02)
    .sort((a, b) => a.away - b.away)
    .slice(0, MOST_TIP_ROWS)
    .map((p) => (placeOf(p) === heading ? p : { ...p, label: `${p.label}, ${placeOf(p)}` }));
  return { ...first, heading, rows: rows.sort((a, b) => a.y - b.y) };
}

function hideTip() {
  tip.hidden = true;
  document.querySelector(".cursor")?.remove();
}

function showTip(event) {
  hideTip();
  const plot = event.currentTarget;
  const panel = plot.closest(".panel");
  const box = plot.getBoundingClientRect();
  const [x, y] = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
  const data = dataOf(panel);
  const found = data.cells ? cellAt(data, x, y) : pointsAt(panel, data, x, y, box);
  if (!found) return;
  element(plot, "circle", { class: "cursor", r: 4, cx: `${found.x * 100}%`, cy: `${found.y * 100}%` });
  tip.replaceChildren();
  element(tip, "div", {}, found.heading);
  for (const { label, value, colour } of found.rows) {
    const row = element(tip, "div");
    element(row, "span", {}, label).style.color = colour ?? "";
    element(row, "b", {}, readable(value));
  }
  tip.hidden = false;
  tip.style.left = "0";
  const right = event.clientX + 16;
  const fits = right + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${fits ? right : Math.max(event.clientX - 16 - tip.offsetWidth, 4)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

for (const plot of all(document, ".plot")) {
  plot.addEventListener("pointermove", showTip);
  plot.addEventListener("pointerdown", showTip);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hideTip());
}
addEventListener("scroll", hideTip);

// The legend singles out a line.

for (const entry of all(document, ".legend > span")) {
  const fade = (on) => () => {
    for (const other of all(entry.closest(".panel, figure"), "[data-label]")) {
      other.classList.toggle("faded", on && other.dataset.label !== entry.dataset.label);
    }
  };
  for (const type of ["pointerenter", "focus"]) entry.addEventListener(type, fade(true));
  for (const type of ["pointerleave", "blur"]) entry.addEventListener(type, fade(false));
}

// The step picker

function showFrame(panel, index) {
  const data = dataOf(panel);
  const frame = data.frames[index];
  if (!frame) return;
  const ticks = panel.querySelector(".y-ticks");
  ticks.replaceChildren();
  for (const [y, text] of frame.ticks ?? data.ticks) {
    element(ticks, "line", { class: "grid", x2: "100%", y1: y, y2: y });
    element(ticks, "text", { class: "y", x: -7, y }, text);
  }
  data.traces = frame.traces;
  all(panel, ".trace").forEach((group, i) => {
    const trace = frame.traces[i];
    for (const entry of all(panel.closest("figure"), ".legend > span")) {
      if (entry.dataset.label !== group.dataset.label) continue;
      entry.dataset.label = entry.lastChild.textContent = trace.label;
    }
    group.dataset.label = trace.label;
    for (const path of all(group, "path")) path.setAttribute("d", trace.paths[path.classList[0]]);
    for (const sign of all(group, "text")) sign.remove();
    for (const [x, y, sign] of trace.signs) element(group, "text", { x: `${x}%`, y: `${y}%` }, sign);
  });
}

for (const input of all(document, ".picker input")) {
  const picker = input.parentElement;
  input.hidden = false;
  input.addEventListener("input", () => {
    const step = (+input.dataset.steps.split(" ")[input.value]).toLocaleString("en");
    picker.querySelector("output").textContent = input.ariaValueText = step;
    const figure = picker.closest("figure");
    for (const panel of all(figure, ".panel")) showFrame(panel, input.value);
    const drawn = all(figure, ".panel").flatMap((panel) => dataOf(panel).traces).filter((trace) => trace.at);
    for (const entry of all(figure, ".legend > span")) {
      entry.hidden = !drawn.some((trace) => trace.label === entry.dataset.label);
    }
  });
}

// Tables sort by a column. What is not a number goes last among numbers.

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const numeric = heading.classList.contains("numeric");
  const compare = (...rows) => {
    const cells = rows.map((row) => row.cells[heading.cellIndex]);
    if (!numeric) return sign * cells[0].textContent.localeCompare(cells[1].textContent, "en", { numeric: true });
    const [a, b] = cells.map((cell) => parseFloat(cell.dataset.value?.replace("inf", "Infinity")));
    return isNaN(a) - isNaN(b) || sign * (a - b) || 0;
  };
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort(compare));
}

for (const heading of all(document, "table:has(tbody tr:nth-child(3)) th")) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sortBy(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
}

// Links within the page. In a notebook's frame, following one would load the notebook itself.

for (const link of all(document, 'a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    const target = document.getElementById(link.getAttribute("href").slice(1));
    target.closest("details")?.setAttribute("open", "");
    if (window === top) return;
    event.preventDefault();
    scrollBy(0, target.getBoundingClientRect().top - 60);
  });
}

const themeSwitch = document.getElementById("theme");
themeSwitch.hidden = false;
themeSwitch.addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
