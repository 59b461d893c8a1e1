// A case's timing, and curves over a size.

const digits = (value) => value?.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
const times = (value) => (value >= 0.1 ? value.toFixed(2) : value.toPrecision(2));
const OUTCOME_TONES = { faster: "gain", slower: "loss", "no clear difference": "unclear" };

// A logarithmic scale that holds every interval whole, with room for the label at 1.
function speedScale(cases) {
  const intervals = cases.filter((each) => each.timing).map((each) => each.timing.speedUp);
  const least = intervals.reduce((found, each) => Math.min(found, each[0]), 0.7);
  const most = intervals.reduce((found, each) => Math.max(found, each[2]), 1.4);
  const [low, high] = [Math.min(least, most ** -0.15), Math.max(most, least ** -0.15)];
  return (value) => `${3 + (94 * Math.log(value / low)) / Math.log(high / low)}%`;
}

function speedAside({ timing, status }, scale) {
  if (!timing) return element("span.speed.quiet", `no valid timing (${status})`);
  const [low, value, high] = timing.speedUp;
  const placed = (name, from, to = from) => {
    const made = element(name);
    having(made.style, { left: scale(from), width: to === from ? "" : `calc(${scale(to)} - ${scale(from)})` });
    return made;
  };
  const reference = scale && having(placed("span.reference", 1), { textContent: "1 = no gain" });
  return element(
    `span.speed.${OUTCOME_TONES[timing.outcome]}`,
    element("span", element("b", `speed-up ${times(value)}`), ` (${times(low)} to ${times(high)})`, timing.isNoisy && ", noisy"),
    scale && element("span.bar", reference, placed("i.interval", low, high), placed("i.value", value)),
    element("span.quiet", [`${digits(timing.fused.us)} µs`, timing.limit].filter(Boolean).join(" · ")),
  );
}

function timingTable({ fused, cascade }) {
  const rows = {
    "Time, µs": (side) => digits(side.us),
    "95% interval": (side) => side.interval.map(digits).join(" to "),
    ...Object.fromEntries([...fused.parts, ...cascade.parts].map(([name]) => [
      `–\u00a0${name.replaceAll("_", " ")}`, (side) => digits(new Map(side.parts).get(name)),
    ])),
    "TFLOPS per rank": (side) => digits(side.tflops),
    "Bus, GB/s": (side) => digits(side.bus),
    "Memory, MB": (side) => digits(side.mb),
  };
  const row = ([title, cell]) => (cell(fused) || cell(cascade))
    && element("tr", element("th", title), [fused, cascade].map((side) => element("td.number", cell(side))));
  return element(
    "table.figures",
    element("thead", element("tr", element("th"), element("th.number", "Fused"), element("th.number", "Cascade"))),
    element("tbody", Object.entries(rows).map(row)),
  );
}

function rankTable({ fused, cascade, slowRank }) {
  const columns = [["Fused", fused.ranks], ["own", fused.own], ["Cascade", cascade.ranks], ["own", cascade.own]]
    .filter(([, values]) => values.length);
  const row = (_, rank) => element(
    rank === slowRank ? "tr.slow" : "tr",
    element("th", rank === slowRank ? `${rank} (slow)` : rank),
    columns.map(([, values]) => element("td.number", digits(values[rank]))),
  );
  return element("div.ranks", element(
    "table.figures",
    element("caption", "Each rank's median, in µs. “own” is the part outside collectives, where it waits for no other rank."),
    element("thead", element("tr", element("th", "Rank"), columns.map(([title]) => element("th.number", title)))),
    element("tbody", fused.ranks.map(row)),
  ));
}

const timingBody = (timing) => [
  timing.lines.map((text) => text && element("p", text)),
  element("div.grid", timingTable(timing), rankTable(timing)),
];

// Plotly would print the ticks between powers of ten in a smaller font.
const ROUND_NUMBERS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const roundTicks = { tickvals: ROUND_NUMBERS, ticktext: ROUND_NUMBERS.map(whole) };

function curvePlots({ axis, points, crossover }) {
  const x = points.map((point) => point.size);
  const isWide = x[0] > 0 && x.at(-1) >= 4 * x[0];
  const ticks = [...new Set(x)];
  const xaxis = { title: asLabel(axis), type: isWide ? "log" : "linear", tickvals: ticks, ticktext: ticks.map(String) };
  const marks = points.filter((point) => !point.now).map((point) => verticalMark(point.size, data.cases[point.case].status, "bad", "bottom"));
  if (crossover !== undefined && crossover !== x[0]) marks.push(verticalMark(crossover, "crossover", "good"));
  const pair = (key) => [
    line("fused", x, points.map((point) => point.now?.[key]), "accent"),
    line("baseline", x, points.map((point) => point.baseline?.[key]), "warn", "dash"),
  ];
  const panel = (title, traces, yaxis, ...shapes) => traces[0].visible
    && plot(title, traces, { xaxis, yaxis, shapes: [...marks, ...shapes], showlegend: true });
  const noGain = {
    type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: colour("quiet"), width: 1 },
    label: { text: "1 = no gain", textposition: "start", yanchor: "bottom", xanchor: "left" },
  };
  return element(
    "div.grid",
    panel("Time", [
      ...pair("fused_us"),
      line("cascade", x, points.map((point) => point.now?.cascade_us), "quiet"),
      line("limit", x, points.map((point) => point.limit), "good", "dot"),
    ], { title: "µs", type: isWide ? "log" : "linear", ...(isWide && roundTicks) }),
    panel("Speed-up over the cascade", pair("speed_up"), { title: "cascade / fused", rangemode: "tozero", autorangeoptions: { include: 1.1 } }, noGain),
    panel("Compute rate", pair("tflops"), { title: "TFLOPS per rank", rangemode: "tozero" }),
    panel("Bus bandwidth", pair("bus_gb_per_s"), { title: "GB/s", rangemode: "tozero" }),
  );
}

function curveRow(curve, isOpen) {
  const cases = curve.points.map((point) => data.cases[point.case]);
  const heading = element(
    "span.about",
    element("b.answer", curve.answer),
    element("span.quiet", `${cases[0].op} · ${cases[0].target} · over ${curve.axis} · ${curve.conditions}`),
    curve.remarks.length > 0 && element("span.remarks", curve.remarks.join("; ")),
  );
  const links = curve.points.map((point, index) => [linkTo({ view: "cases", id: cases[index].id }, `${curve.axis}=${point.size}`), " "]);
  return openableRow(heading, () => [curvePlots(curve), element("p.quiet", "Bars are 95% intervals. “baseline” is the earlier run's fused kernel, and “limit” is perfect overlap. Cases: ", links)], isOpen);
}
