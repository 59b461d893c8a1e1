// The views of a night's page.

const MOST_OPENED = 3;

function errorPicture({ title, caption, tiles, rows, rowTitle, columns }) {
  if (!tiles.length) return element("p", element("b", title), ` ${caption}`);
  const edges = (length, count) => Array.from({ length: count + 1 }, (_, index) => Math.ceil((index * length) / count));
  const [x, y] = [edges(columns, tiles[0].length), edges(rows, tiles.length)];
  const span = (bounds, index) => `${bounds[index]} to ${bounds[index + 1] - 1}`;
  const z = tiles.map((row) => [...row].map(Number));
  const text = z.map((row, i) => row.map((digit, j) =>
    `rows ${span(y, i)}, columns ${span(x, j)}: ${digit ? `up to ${Math.round(digit / 0.09)}% wrong` : "right"}`));
  // Even one wrong element gets a colour that the eye cannot miss.
  const colorscale = [[0, colour("line")], [0.05, colour("line")], [0.06, colour("few-wrong")], [1, colour("all-wrong")]];
  const ticks = (bounds) => ({
    tickvals: bounds.filter((_, index) => index % Math.ceil((bounds.length - 1) / 4) === 0 || index === bounds.length - 1),
    tickformat: "d", ticks: "outside", showgrid: false,
  });
  const map = { type: "heatmap", x, y, z, text, hoverinfo: "text", zmin: 0, zmax: 9, xgap: 1, ygap: 1, colorscale, showscale: false };
  const layout = { xaxis: { title: "column", ...ticks(x) }, yaxis: { title: rowTitle, autorange: "reversed", ...ticks(y) } };
  const key = { line: "right", "few-wrong": "partly wrong", "all-wrong": "all wrong" };
  const swatch = ([name, words]) => [having(element("i.swatch"), { style: `background: var(--${name})` }), words];
  return element("div", plot(title, [map], layout, caption), element("small", Object.entries(key).map(swatch)));
}

function rerunBox({ rerun, rerunOn }) {
  const command = having(element("code", rerun), { tabIndex: 0 });
  const copy = element("button.copy", "Copy");
  // The newer clipboard interface is absent on a page that is served over plain http.
  copy.onclick = () => {
    getSelection().selectAllChildren(command);
    copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  return [element("p.quiet", `Rerun ${rerunOn}:`), element("div.rerun", command, copy)];
}

function caseBody(each) {
  return [
    each.lines.map((text) => element("p.message", text)),
    element("p.quiet", [each.where, each.options, each.inputs].filter(Boolean).join(" · "), " · ", linkTo({ view: "cases", id: each.id }, "Link")),
    each.pictures.length > 0 && element("div.grid", each.pictures.map(errorPicture)),
    each.timing && timingBody(each.timing),
    rerunBox(each),
  ];
}

function caseRow(each, isOpen, scale) {
  const aside = (each.timing || scale) && speedAside(each, scale);
  return openableRow(caseHeading(each, aside), () => caseBody(each), isOpen);
}

function showOverview() {
  const red = data.cases.filter((each) => each.isRed);
  const toSpeed = element("small", linkTo({ view: "speed" }, "See the plots"));
  byId("red").replaceChildren(...(red.length ? [
    element("h3", `To look at: ${whole(red.length)} `, element("small", "New failures come first. Open a row for its details.")),
    pagedList(red, (each, index) => caseRow(each, index === 0), 10),
  ] : []));
  byId("crossovers").replaceChildren(...(data.curves.length ? [
    element("h3", "Crossovers ", toSpeed),
    pagedList(data.curves, (curve, index) => curveRow(curve, !red.length && index === 0), 5),
  ] : []));
}

function showCases() {
  const found = matching(data.cases);
  const list = pagedList(found, (each) => caseRow(each, found.length <= MOST_OPENED));
  byId("cases").replaceChildren(matchCount(found, data.cases, "case"), list);
}

function showSpeed() {
  const timed = data.cases.filter((each) => each.isTimed);
  const found = matching(timed);
  const isFound = new Set(found);
  const curves = data.curves.filter((curve) => curve.points.some((point) => isFound.has(data.cases[point.case])));
  const order = (each) => (each.isRed ? -1 : each.timing?.speedUp[1] ?? Number.MAX_VALUE);
  found.sort((one, other) => order(one) - order(other));
  const scale = speedScale(found);
  byId("speed").replaceChildren(element(
    "div",
    matchCount(found, timed, "timed case"),
    curves.length > 0 && pagedList(curves, (curve, index) => curveRow(curve, index === 0), 5),
    element("p.quiet", "Red cases come first, then the lowest speed-up. A grey 95% interval shows no clear difference."),
    pagedList(found, (each) => caseRow(each, found.length === 1, scale)),
  ));
}

function showView() {
  const tabs = [...document.querySelectorAll("[data-tab]")];
  const view = tabs.some((tab) => tab.dataset.tab === state().view) ? state().view : "overview";
  for (const tab of tabs) {
    const keepsFilter = ["cases", "speed"].includes(tab.dataset.tab);
    tab.href = addressOf({ ...(keepsFilter && state()), id: "", view: tab.dataset.tab });
    tab.ariaCurrent = tab.dataset.tab === view ? "page" : null;
  }
  for (const part of document.querySelectorAll("[data-view]")) part.hidden = !part.dataset.view.includes(view);
  for (const id of ["red", "crossovers", "cases", "speed"]) byId(id).replaceChildren();
  ({ overview: showOverview, cases: showCases, speed: showSpeed })[view]?.();
}

start(showView, () => (state().view === "speed" ? "speed" : "cases"));
