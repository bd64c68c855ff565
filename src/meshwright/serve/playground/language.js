// The page of a language model. The conversation and the settings are kept in the browser, so they survive a reload.
"use strict";
const FIELDS = [
  ...["prompt", "mode", "adapter", "max_tokens", "temperature", "top_p", "seed"],
  ...["system", "tools", "schema", "reasoning_effort"],
];
let models = [];
// A turn is the user's or a tool's {role, content}, or a reply: {role, prompt, reasoning, pieces, calls, note}.
let turnsByMode = { chat: [], text: [] };
let controller = null;

const isChat = () => $("mode").value === "chat";
const turns = () => turnsByMode[$("mode").value];
const textOf = (pieces) => pieces.map((each) => each.text).join("");
const storageKey = () => `meshwright:${models[0].id}`;

function save() {
  if (!models.length) return;
  window.onpagehide = controller ? save : null;
  const state = { fields: Object.fromEntries(FIELDS.map((id) => [id, $(id).value])), turnsByMode };
  const withoutTokens = (key, value) => (key === "tokens" ? undefined : value);
  for (const replacer of [undefined, withoutTokens]) {
    try {
      return localStorage.setItem(storageKey(), JSON.stringify(state, replacer));
    } catch {} // It is full, or switched off.
  }
}

function restore() {
  try {
    const state = JSON.parse(localStorage.getItem(storageKey()));
    turnsByMode = state.turnsByMode;
    for (const id of FIELDS) if (id !== "prompt" || !$(id).value) $(id).value = state.fields[id];
  } catch {} // Nothing was saved.
}

async function describeModels() {
  const { data } = await (await call("v1/models")).json();
  const isFirst = !models.length;
  models = data;
  $("model").textContent = `${models[0].id} · ${models[0].max_model_len.toLocaleString()} tokens of context`;
  if (isFirst) {
    $("adapter").replaceChildren(...models.map(({ id }, index) => new Option(index ? id : "None", id)));
    $("adapter-field").hidden = models.length === 1;
    restore();
    showAll();
  }
  showError("");
}

// The last reply's calls that have no result yet.
function unanswered() {
  const last = turns().findLastIndex((turn) => turn.role !== "tool");
  return (turns()[last]?.calls ?? []).slice(turns().length - 1 - last);
}

function showControls() {
  const [waiting] = unanswered();
  $("prompt-label").textContent = waiting ? `The result of ${waiting.function.name}` : "Prompt";
  $("legend").hidden = !$("output").querySelector(".token");
  $("generate").disabled = Boolean(controller) || !models.length;
  $("stop").disabled = !controller;
  for (const id of ["clear", "mode", "adapter"]) $(id).disabled = Boolean(controller);
}

function showAll() {
  $("adapter").selectedIndex = Math.max(0, $("adapter").selectedIndex);
  const { chat } = models[$("adapter").selectedIndex];
  $("mode").options[0].disabled = !chat;
  if (!chat) $("mode").value = "text";
  for (const each of document.querySelectorAll(".for-chat")) each.hidden = !isChat();
  showAlternatives(null);
  $("output").replaceChildren();
  turns().forEach(showTurn);
  showControls();
}

// For a reply, it gives the functions that add to it.
function showTurn(turn) {
  const article = element("article", "", turn.role);
  const text = element("div", turn.content ?? "", "text");
  article.append(element("h2", { user: "You", tool: "Tool", assistant: "Model" }[turn.role]), text);
  $("output").append(article);
  if (turn.role !== "assistant") return;

  const details = Object.assign(element("details", ""), { open: true, hidden: true });
  const thoughts = element("div", "", "reasoning");
  const note = element("p", turn.note, "note");
  details.append(element("summary", "Reasoning"), thoughts);
  text.before(details);
  article.append(note);
  if (turn.prompt) text.append(element("span", turn.prompt, "prompt"));
  const add = {
    reasoning(piece) {
      details.hidden = false;
      appendPiece(thoughts, piece);
    },
    pieces: (piece) => appendPiece(text, piece),
    calls: (call) => note.before(element("pre", `${call.function.name}(${call.function.arguments})`, "call")),
  };
  for (const part in add) turn[part].forEach(add[part]);
  return { add, note };
}

function asMessage({ role, content, tool_call_id, reasoning, pieces, calls }) {
  if (role !== "assistant") return { role, content, tool_call_id };
  const tool_calls = calls.length ? calls.map(({ id, type, function: called }) => ({ id, type, function: called })) : undefined;
  return { role, content: textOf(pieces), reasoning_content: textOf(reasoning) || undefined, tool_calls };
}

function jsonField(id, name) {
  try {
    return $(id).value.trim() ? JSON.parse($(id).value) : undefined;
  } catch (error) {
    throw new Error(`${name} cannot be read as JSON: ${error.message}`);
  }
}

function bodyFor(asked) {
  const schema = jsonField("schema", "The schema");
  const body = {
    model: $("adapter").value,
    stream: true,
    seed: $("seed").value ? Number($("seed").value) : Math.floor(Math.random() * 1e6),
    response_format: schema && { type: "json_schema", json_schema: { name: "reply", schema } },
  };
  for (const id of ["max_tokens", "temperature", "top_p"]) body[id] = Number($(id).value);
  if (!isChat()) return { ...body, prompt: asked.content, logprobs: 5 };
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return {
    ...body,
    messages: [...system, ...turns(), asked].map(asMessage),
    tools: jsonField("tools", "The list of tools"),
    reasoning_effort: $("reasoning_effort").value || undefined,
    logprobs: true,
    top_logprobs: 5,
  };
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0];
    }
  }
  throw new Error("The server stopped before the text was finished.");
}

function accept(asked) {
  turns().push(asked);
  showTurn(asked);
  if ($("prompt").value === asked.content) $("prompt").value = "";
}

// The page changes only once the server has taken the request, so a refusal leaves all as it was.
async function generate(asked) {
  const body = bodyFor(asked);
  const started = performance.now();
  const options = { method: "POST", body: JSON.stringify(body), signal: controller.signal };
  const response = await call(isChat() ? "v1/chat/completions" : "v1/completions", options);
  const reply = { role: "assistant", reasoning: [], pieces: [], calls: [], note: `Seed ${body.seed}` };
  if (isChat()) {
    accept(asked);
  } else {
    reply.prompt = asked.content;
    turnsByMode.text = [];
    showAll();
  }
  turns().push(reply);
  const { add, note } = showTurn(reply);
  $("generate").scrollIntoView({ block: "nearest" });

  const aligner = new Aligner();
  let count = 0;
  for await (const choice of events(response)) {
    const follows = !pointedAt && $("generate").getBoundingClientRect().bottom <= innerHeight + 1;
    const { reasoning_content, content, tool_calls } = choice.delta ?? { content: choice.text };
    const tokens = tokensOf(choice.logprobs);
    aligner.add(tokens);
    const parts = {
      reasoning: reasoning_content ? aligner.claim(reasoning_content) : [],
      pieces: content ? aligner.claim(content) : [],
      calls: tool_calls ?? [],
    };
    for (const part in parts) {
      reply[part].push(...parts[part]);
      parts[part].forEach(add[part]);
    }
    count += tokens.length;
    const speed = ((1000 * count) / (performance.now() - started)).toFixed(1);
    const ending = { stop: " · finished", tool_calls: " · finished", length: " · reached the limit" }[choice.finish_reason];
    note.textContent = reply.note = `Seed ${body.seed} · ${count} tokens · ${speed} a second${ending ?? ""}`;
    if (follows) $("generate").scrollIntoView({ block: "nearest" });
  }
}

async function send() {
  const [waiting, ...others] = unanswered();
  const content = $("prompt").value;
  const asked = waiting ? { role: "tool", content, tool_call_id: waiting.id } : { role: "user", content };
  if (!(content.trim() || waiting)) throw new Error("Type a prompt first.");
  if (others.length) return accept(asked);
  $("status").textContent = "Generating…";
  await generate(asked);
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (controller || !models.length) return;
  showError("");
  controller = new AbortController();
  window.onpagehide = save;
  showControls();
  try {
    await send();
    $("status").textContent = "";
  } catch (error) {
    const stopped = error.name === "AbortError";
    $("status").textContent = stopped ? "Stopped" : "";
    if (!stopped) showError(error instanceof TypeError ? "The server cannot be reached." : error.message);
  }
  controller = null;
  showControls();
  save();
  if (document.activeElement === document.body || document.activeElement.disabled) $("prompt").focus({ preventScroll: true });
};
$("stop").onclick = () => controller.abort();
$("clear").onclick = () => {
  turnsByMode[$("mode").value] = [];
  showError("");
  if (models.length) showAll();
  save();
  $("prompt").focus();
};
$("mode").onchange = $("adapter").onchange = () => models.length && showAll();
$("form").onchange = save;
$("form").oninput = () => {
  window.onpagehide = save; // Only in a tab that is in use, or an idle one would overwrite the conversation.
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
};
$("key").onchange = () => describeModels().catch((error) => showError(error.message));
$("key").onchange();
