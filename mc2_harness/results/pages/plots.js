// Plots in the page's colours. Each is drawn when it scrolls into view.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// Plotly reads some HTML tags in its labels.
const asLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const libraryLoaded = new Promise((resolve) => addEventListener("load", resolve));

const plotsToDraw = new IntersectionObserver(async (sightings) => {
  await libraryLoaded;
  for (const { target, isIntersecting } of sightings) {
    if (isIntersecting && target.isConnected) {
      plotsToDraw.unobserve(target);
      target.draw();
    }
  }
}, { rootMargin: "200px" });

function forgetPlots() {
  plotsToDraw.disconnect();
  document.querySelectorAll(".js-plotly-plot").forEach((drawn) => Plotly.purge(drawn));
}

function plot(title, traces, { xaxis, yaxis, ...layout }, caption) {
  const axis = (own) => ({
    gridcolor: colour("line"), linecolor: colour("quiet"), showline: true, zeroline: false,
    exponentformat: "none", automargin: true, fixedrange: true, ...own, title: { text: own.title, standoff: 6 },
  });
  const area = element("div.plot");
  area.draw = () => Plotly.newPlot(area, traces, {
    font: { color: colour("ink"), size: 12, family: getComputedStyle(area).fontFamily },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", margin: { l: 8, r: 12, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" }, dragmode: false,
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("ink") } },
    xaxis: axis(xaxis), yaxis: axis(yaxis), ...layout,
  }, { displayModeBar: false, responsive: true });
  plotsToDraw.observe(area);
  return element("figure", element("figcaption", element("b", title), caption && element("span.quiet", caption)), area);
}

// Each estimate is [low, value, high], a bare value, or nothing, which leaves a gap in the line.
function line(name, x, estimates, colourName, dash = "solid") {
  const triples = estimates.map((each) => (typeof each === "number" ? [each, each, each] : each));
  const color = colour(colourName);
  return {
    name, x, y: triples.map((each) => each?.[1] ?? null), visible: triples.some(Boolean),
    mode: "lines+markers", zorder: dash === "solid" ? 1 : 0, line: { color, dash, width: 2 }, marker: { size: dash === "solid" ? 6 : 4 },
    error_y: {
      array: triples.map((each) => each && each[2] - each[1]),
      arrayminus: triples.map((each) => each && each[1] - each[0]),
      visible: estimates.some(Array.isArray), color, thickness: 1, width: 3,
    },
  };
}

function verticalMark(x, text, colourName, place = "top") {
  const color = colour(colourName);
  return {
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color, width: 1.5, dash: "dot" },
    label: { text, textposition: place === "top" ? "end" : "start", textangle: 0, yanchor: place, xanchor: "right", font: { color } },
  };
}
