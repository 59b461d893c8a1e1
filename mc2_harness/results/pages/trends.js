// The page of trends: each case's figures, run by run.

const MOST_TICKS = 6;

function trendPlots(each) {
  const x = each.runs.map((_, index) => index);
  const runs = each.runs.map((place) => data.runs[place]);
  const names = runs.map((run) => `${run.day}<br>${asLabel(run.label?.slice(0, 12) ?? "")}`);
  const text = runs.map((run) => asLabel([run.id, run.label].filter(Boolean).join(", label ")));
  const panel = (figure, title, unit, traces, caption) => {
    const steps = each.steps.filter((step) => step.figure === figure).map((step) => ({ ...step, x: each.runs.indexOf(step.run) }));
    // A run that stepped is always named, and the regular ticks make room for it.
    const gap = Math.ceil(x.length / MOST_TICKS);
    const isClear = (index) => steps.every((step) => Math.abs(step.x - index) >= gap);
    const tickvals = x.filter((index) => steps.some((step) => step.x === index) || ((x.length - 1 - index) % gap === 0 && isClear(index)));
    const size = ({ before, after }) => (figure === "time"
      ? (after / before - 1).toLocaleString("en", { style: "percent", signDisplay: "always" })
      : `to ${after.toFixed(2)}`);
    const failed = {
      name: "did not pass", x: each.failures.map(([index]) => index), y: each.failures.map(() => 1), yaxis: "y2", cliponaxis: false,
      text: each.failures.map(([index, status]) => `${status} in ${text[index]}`), hoverinfo: "text",
      mode: "markers", marker: { symbol: "x", size: 9, color: colour("bad") }, visible: each.failures.length > 0,
    };
    return plot(title, [...traces.map((trace) => ({ ...trace, text, hoverinfo: "y+text", cliponaxis: false })), failed], {
      xaxis: { title: "run: day and label", tickvals, ticktext: tickvals.map((index) => names[index]), ticklabeloverflow: "allow", range: [-0.5, x.length - 0.5] },
      yaxis: { title: unit, rangemode: "tozero" },
      shapes: steps.map((step) => verticalMark(step.x, `${step.isGradual ? "drift" : "step"} ${size(step)}`, step.after > step.before ? "bad" : "good", "bottom")),
      yaxis2: { overlaying: "y", range: [0, 1.04], visible: false, fixedrange: true },
      showlegend: true,
    }, caption);
  };
  const plots = [
    each.time && panel("time", "Time", "µs", [line("fused", x, each.time, "accent"), line("cascade", x, each.cascade ?? [], "quiet")]),
    each.margin && panel("margin", "Error margin", "noise units", [line("worst element", x, each.margin, "accent")], "Lower is better."),
  ];
  return plots.some(Boolean) ? element("div.grid", plots) : element("p.quiet", "No run has stored a time or an error margin for it.");
}

function showTrends() {
  const found = matching(data.cases);
  const body = (each) => [each.lines.map((text) => element("p.message", text)), element("p.quiet", each.where), trendPlots(each)];
  const list = pagedList(found, (each, index) => openableRow(caseHeading(each), () => body(each), index < 3));
  byId("cases").replaceChildren(matchCount(found, data.cases, "case"), list);
}

start(showTrends, () => "cases");
