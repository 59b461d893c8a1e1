"use strict";

const pageSize = Number(document.body.dataset.pageSize);
const wordsInput = document.getElementById("words");
const statusInput = document.getElementById("status");

const lists = [...document.querySelectorAll("section")].map((section) => ({
  section,
  limit: pageSize,
  items: [...section.querySelectorAll("[data-status]")].map((element) => ({
    element,
    text: `${element.dataset.words} ${element.textContent}`.toLowerCase(),
  })),
}));

// One pixel per tile. Even the fewest wrong elements get a colour that the eye cannot miss.
function draw(canvas) {
  const rows = canvas.dataset.map.split(" ");
  canvas.width = rows[0].length;
  canvas.height = rows.length;
  const context = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((digit, x) => {
    context.fillStyle = digit === "0" ? "#eef2f6" : `hsl(2 72% ${76 - 4 * digit}%)`;
    context.fillRect(x, y, 1, 1);
  }));
  delete canvas.dataset.map;
}

function show(list) {
  const words = wordsInput.value.toLowerCase().split(/\s+/);
  const status = statusInput.value;
  let matches = 0;
  for (const { element, text } of list.items) {
    const match = (!status || element.dataset.status === status) && words.every((word) => text.includes(word));
    element.hidden = !match || ++matches > list.limit;
    if (!element.hidden) element.querySelectorAll("canvas[data-map]").forEach(draw);
  }
  const all = list.items.length;
  list.section.hidden = !matches;
  list.section.querySelector(".count").textContent = matches === all ? all : `${matches} of ${all}`;
  list.section.querySelector(".more").hidden = matches <= list.limit;
}

function filter() {
  for (const list of lists) {
    list.limit = pageSize;
    show(list);
  }
  document.getElementById("nothing").hidden = lists.some((list) => !list.section.hidden);
}

for (const list of lists) {
  list.section.querySelector(".more").addEventListener("click", () => {
    list.limit *= 4;
    show(list);
  });
}
wordsInput.addEventListener("input", filter);
statusInput.addEventListener("input", filter);
filter();
