// Tokens coloured by probability, and the card of alternatives for the one that is pointed at.

const card = document.getElementById("alternatives");
const row = document.getElementById("alternative").content.firstElementChild;

// Each with its least probability, as in the legend.
const ODDS = [["likely", 0.6], ["fair", 0.25], ["unlikely", 0.05], ["rare", 0]];

const tokensOfSpan = new WeakMap();
let inspected = null;

/** Shows a piece at the end of `parent`. The halves of a piece that was cut share a span again. */
export function appendPiece(parent, { text, tokens }) {
  if (tokens.length === 0) parent.append(text);
  else if (tokensOfSpan.get(parent.lastChild) === tokens) parent.lastChild.append(text);
  else parent.append(span(text, tokens));
}

function span(text, tokens) {
  const node = document.createElement("span");
  const probability = tokens.reduce((product, token) => product * token.probability, 1);
  node.textContent = text;
  if (text.startsWith("\n")) node.className = "line-break";
  node.dataset.odds = ODDS.find(([, least]) => probability >= least)[0];
  tokensOfSpan.set(node, tokens);
  return node;
}

/** Lets a pointer or the arrow keys choose among the tokens in `element`. */
export function makeInspectable(element) {
  element.addEventListener("pointerover", ({ target }) => inspect(target));
  element.addEventListener("click", ({ target }) => inspect(target));
  element.addEventListener("mouseleave", () => inspect(null));
  element.addEventListener("focusout", () => inspect(null));
  element.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.metaKey || event.shiftKey) return;
    const spans = [...element.querySelectorAll("[data-odds]")];
    // Without tokens to choose among, the keys are left to scroll a code block.
    if (spans.length === 0) return;
    event.preventDefault();
    const at = spans.indexOf(inspected);
    const next = spans.at((at < 0 ? Math.min(step, 0) : at + step) % spans.length);
    next.scrollIntoView({ block: "nearest" });
    inspect(next);
  });
}

/** Anything but a token's span closes the card. */
function inspect(node) {
  inspected?.classList.remove("inspected");
  inspected = tokensOfSpan.has(node) ? node : null;
  card.hidden = !inspected;
  if (!inspected) return;
  inspected.classList.add("inspected");
  card.replaceChildren(...tokensOfSpan.get(inspected).map(ranking));
  placeCard();
}

function ranking(chosen) {
  const list = document.createElement("ol");
  const tokens = [chosen, ...chosen.alternatives].sort((a, b) => b.probability - a.probability);
  for (const token of tokens) {
    const item = list.appendChild(row.cloneNode(true));
    item.firstChild.textContent = visible(token.name);
    item.lastChild.textContent = percentage(token.probability);
    item.style.setProperty("--share", `${100 * token.probability}%`);
    item.setAttribute("aria-current", token === chosen);
  }
  return list;
}

function visible(name) {
  return name.replaceAll(" ", "·").replaceAll("\n", "\\n").replaceAll("\t", "\\t");
}

function percentage(probability) {
  return probability < 0.001 ? "< 0.1%" : `${(100 * probability).toFixed(1)}%`;
}

/** Below the token if there is room, and always within the window. */
function placeCard() {
  if (!inspected) return;
  const gap = 8;
  const { left, top, bottom } = inspected.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = card;
  const y = bottom + height + 2 * gap < innerHeight ? bottom + gap : top - height - gap;
  card.style.left = `${Math.max(gap, Math.min(left, innerWidth - width - gap))}px`;
  card.style.top = `${Math.max(gap, y)}px`;
}

addEventListener("scroll", placeCard, { capture: true });
addEventListener("keydown", ({ key }) => key === "Escape" && inspect(null));
