
"use strict";
const find = (selector) => document.querySelector(selector);

for (const button of document.querySelectorAll(".digests button")) {
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    const digest = button.closest("tr").querySelector("code").textContent;
    button.textContent = await navigator.clipboard.writeText(digest).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

let closed = [];
addEventListener("beforeprint", () => {
  closed = [...document.querySelectorAll("details:not([open])")];
  closed.forEach((details) => (details.open = true));
});
addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)));

const stored = find("#rows");
if (stored) {
  const step = Number(stored.dataset.shown);
  const columns = [...document.querySelectorAll("#flipped th")].map((cell) => cell.textContent);
  let data, most = step;

  const show = () => {
    // Parsed at the first use, so that the page opens at once however many rows it has.
    data ??= JSON.parse(stored.textContent);
    const words = find("#words").value.toLowerCase(), outcome = find("#outcome").value;
    const head = data.heads[find("#head").selectedIndex - 1];
    const matches = data.rows.filter((row) =>
      (!outcome || row[0] === outcome) && (head === undefined || row[1] === head) &&
      (!words || row.some((text, index) => index > 1 && text.toLowerCase().includes(words))));
    const body = find("#flipped tbody");
    body.replaceChildren();
    for (const row of matches.slice(0, most)) {
      const line = body.insertRow();
      row.forEach((text, index) => {
        const cell = line.insertCell();
        cell.textContent = text;
        cell.dataset.column = columns[index];
      });
    }
    const counts = [body.rows.length, matches.length].map((count) => count.toLocaleString("en"));
    find("#matches").textContent = `${counts[0]} of ${counts[1]} shown`;
    find("#more").hidden = matches.length <= most;
  };

  find("#filter").hidden = false;
  find("#more").hidden = Number(stored.dataset.total) <= step;
  find("#filter").addEventListener("input", () => { most = step; show(); });
  find("#more").addEventListener("click", () => { most += 4 * step; show(); });
}
