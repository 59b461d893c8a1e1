// The filter, and lists of cases. Text enters the page only as text nodes, so it never becomes markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE_SIZE = 25;
const EXACT_KEYS = ["op", "target", "fault"];

function element(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

const having = Object.assign;
const whole = (count) => count.toLocaleString("en");

// The address holds the view and the filter, so Back, a reload and a shared link all keep them.
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (wanted) => `#${new URLSearchParams(Object.entries(wanted).filter(([, value]) => value))}`;
const linkTo = (wanted, ...children) => having(element("a", children), { href: addressOf(wanted) });

data.cases.forEach((each, index) => {
  const fields = [each.name, each.op, each.target, each.status, each.badge, each.shape, each.options, each.where];
  each.id = String(index + 1);
  each.text = [...fields, ...each.marks, each.fault, each.summary].join(" ").toLowerCase();
});

// A number alone or after "=" must match in full: m=16 is not m=160.
function wordTest(word) {
  if (!/^(\w+=)?\d+$/.test(word)) return (each) => each.text.includes(word);
  const pattern = new RegExp(`(?<![${word.includes("=") ? "\\w" : "\\d"}])${word}(?!\\d)`);
  return (each) => pattern.test(each.text);
}

function matching(cases) {
  const wanted = state();
  const tests = [...EXACT_KEYS, "id"].filter((key) => wanted[key]).map((key) => (each) => each[key] === wanted[key]);
  if (wanted.show) tests.push((each) => each.status === wanted.show || each.marks.includes(wanted.show));
  const words = (wanted.words ?? "").toLowerCase().replace(/(?<!\S)case\s+(\d+)(?!\S)/g, (_, number) => {
    tests.push((each) => each.number === Number(number));
    return "";
  });
  tests.push(...words.split(/\s+/).filter(Boolean).map(wordTest));
  const found = cases.filter((each) => tests.every((test) => test(each)));
  const isNamed = (each) => each.name.toLowerCase() === words.trim();
  return [...found.filter(isNamed), ...found.filter((each) => !isNamed(each))];
}

function matchCount(found, all, noun) {
  const wanted = state();
  const isFiltered = [...EXACT_KEYS, "id", "show", "words"].some((key) => wanted[key]);
  const count = isFiltered ? `${whole(found.length)} of ${whole(all.length)}` : whole(all.length);
  const heading = element(
    "h3.count",
    `${count} ${noun}${all.length === 1 ? "" : "s"} `,
    EXACT_KEYS.map((key) => wanted[key] && [element("span.tag", wanted[key]), " "]),
    isFiltered && element("small", linkTo({ view: wanted.view }, "Clear the filter")),
  );
  return having(heading, { role: "status" });
}

// Only the rows in view are made, so a list of any length costs the same.
function pagedList(items, row, size = PAGE_SIZE) {
  const list = element("div.list");
  const more = element("button.more");
  const extend = (count) => {
    const start = list.children.length;
    list.append(...items.slice(start, start + count).map((item, index) => row(item, start + index)));
    more.hidden = list.children.length === items.length;
    more.textContent = `Show more (${whole(items.length - list.children.length)} left)`;
  };
  more.onclick = () => extend(Math.max(PAGE_SIZE, list.children.length));
  extend(size);
  return items.length ? element("div", list, more) : element("p.quiet", "Nothing matches the filter.");
}

// `body` is called when the row is first opened.
function openableRow(heading, body, isOpen) {
  const row = element("details.row", element("summary", heading));
  const fill = () => row.open && row.children.length === 1 && row.append(element("div.body", body()));
  having(row, { open: isOpen, ontoggle: fill });
  fill();
  return row;
}

function caseHeading(each, aside) {
  const tags = each.marks.filter((mark) => mark !== "failure").map((mark) => element(`span.tag.${data.tones[mark]}`, mark));
  if (each.was) tags.push(element("span.tag", `was ${each.was}`));
  return [
    element(`span.status.${each.badge}`, each.badge),
    element(
      "span.about",
      element("span", element("b.name", each.name), tags.map((tag) => [" ", tag])),
      element("span.quiet", `${each.op} · ${each.target} · `, element("span.shape", each.shape)),
      each.summary && element("span.summary", each.summary),
    ),
    aside,
  ];
}

// `viewOfMatches` names the view in which the filter's result can be seen.
function start(render, viewOfMatches) {
  const refresh = () => {
    for (const id of ["words", "show"]) {
      if (byId(id).value !== (state()[id] ?? "")) byId(id).value = state()[id] ?? "";
    }
    forgetPlots();
    render();
  };
  for (const id of ["words", "show"]) {
    byId(id).addEventListener("input", () => {
      const view = viewOfMatches();
      const address = addressOf({ ...state(), id: "", view, [id]: byId(id).value });
      history[view === state().view ? "replaceState" : "pushState"](null, "", address);
      refresh();
      scrollTo(0, 0);
    });
  }
  addEventListener("hashchange", () => {
    refresh();
    scrollTo(0, 0);
  });
  // A browser may put its own idea of the filter's text back after Back.
  addEventListener("pageshow", refresh);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
  refresh();
}
