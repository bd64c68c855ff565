// A reply's tokens: coloured by their probability, each with the others that the model considered.
"use strict";
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(2)}%`;
const tokensOfSpan = new WeakMap();
let pointedAt = null;

function tokensOf(logprobs) {
  if (logprobs.content) {
    return logprobs.content.map(({ token, logprob, top_logprobs }) => ({
      token,
      logprob,
      top: top_logprobs.map((each) => [each.token, each.logprob]),
    }));
  }
  return logprobs.tokens.map((token, index) => ({
    token,
    logprob: logprobs.token_logprobs[index],
    top: Object.entries(logprobs.top_logprobs[index]),
  }));
}

function bytesOf({ token }) {
  const isPart = /^bytes:(\\x[0-9a-f]{2})+$/.test(token);
  return isPart ? token.split("\\x").slice(1).map((hex) => parseInt(hex, 16)) : [...new TextEncoder().encode(token)];
}

// The server sends tokens, and apart from them the reasoning and the content that they spell. This matches the two.
class Aligner {
  #unfinished = []; // Tokens that end inside a character.
  #pieces = []; // Whole characters with their tokens, which no text has claimed yet.

  add(tokens) {
    for (const token of tokens) {
      this.#unfinished.push(token);
      const bytes = Uint8Array.from(this.#unfinished.flatMap(bytesOf));
      const decoded = (options) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes, options);
      if (decoded() === decoded({ stream: true })) this.#pieces.push({ text: decoded(), tokens: this.#unfinished.splice(0) });
    }
  }

  claim(text) {
    let start = this.#pieces.map((each) => each.text).join("").lastIndexOf(text);
    if (start < 0) return [{ text }];
    const claimed = [];
    for (let end = start + text.length; end > 0; ) {
      const piece = this.#pieces.shift();
      const own = piece.text.slice(Math.max(0, start), end);
      if (own) claimed.push({ ...piece, text: own });
      if (end < piece.text.length) this.#pieces.unshift({ ...piece, text: piece.text.slice(end) });
      start -= piece.text.length;
      end -= piece.text.length;
    }
    return claimed;
  }
}

// A character of several tokens has the probability of them all.
function appendPiece(parent, { text, tokens }) {
  if (!tokens) return parent.append(element("span", text));
  const logprob = tokens.reduce((sum, each) => sum + each.logprob, 0);
  const band = [0.01, 0.1, 0.5].filter((edge) => Math.exp(logprob) >= edge).length;
  const span = element("span", text, `token p${band}`);
  span.tabIndex = parent.querySelector(".token") ? -1 : 0;
  tokensOfSpan.set(span, { tokens, logprob });
  parent.append(span);
}

function showAlternatives(span) {
  if (span === pointedAt) return;
  pointedAt?.removeAttribute("aria-describedby");
  pointedAt = span;
  const table = $("alternatives");
  table.hidden = !span;
  if (!span) return;
  const { tokens, logprob } = tokensOfSpan.get(span);
  const several = tokens.length > 1 ? `, in ${tokens.length} tokens` : "";
  table.replaceChildren(element("caption", `${JSON.stringify(span.textContent)}: ${percent(logprob)}${several}`));
  for (const { token, logprob, top } of tokens) {
    const likeliest = [...top].sort((one, other) => other[1] - one[1]).slice(0, several ? 2 : 5);
    const body = table.createTBody();
    for (const [name, value] of new Map([...likeliest, [token, logprob]])) {
      const row = element("tr", "", name === token ? "chosen" : "");
      row.append(element("td", JSON.stringify(name)), element("td", percent(value)));
      body.append(row);
    }
  }
  span.setAttribute("aria-describedby", "alternatives");
  placeAlternatives();
}

function placeAlternatives() {
  if (!pointedAt) return;
  const table = $("alternatives");
  const token = pointedAt.getBoundingClientRect();
  const { width, height } = table.getBoundingClientRect();
  const within = (value, most) => `${Math.max(4, Math.min(value, most - 4))}px`;
  const fitsBelow = token.bottom + height + 8 <= innerHeight;
  table.style.left = within(token.left, document.documentElement.clientWidth - width);
  table.style.top = within(fitsBelow ? token.bottom + 4 : token.top - height - 4, innerHeight - height);
}

const asToken = (target) => (tokensOfSpan.has(target) ? target : null);
const showFocused = () => showAlternatives(asToken(document.activeElement));

// A finger that scrolls passes over tokens too, so only a mouse points. A tap gives the focus.
$("output").onpointermove = (event) => {
  if (event.pointerType === "mouse") showAlternatives(asToken(event.target) ?? asToken(document.activeElement));
};
$("output").onpointerleave = (event) => event.pointerType === "mouse" && showFocused();
$("output").addEventListener("focusin", showFocused);
$("output").addEventListener("focusout", () => showAlternatives(null));
$("output").onkeydown = (event) => {
  const span = asToken(event.target);
  if (!span) return;
  if (event.key === "Escape") return showAlternatives(null);
  const all = [...span.parentElement.querySelectorAll(".token")];
  const at = all.indexOf(span);
  const next = all[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: all.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  span.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
};
addEventListener("scroll", placeAlternatives);
addEventListener("resize", placeAlternatives);
