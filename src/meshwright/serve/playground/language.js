// The page of a language model.
"use strict";
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(2)}%`;
let controller;

async function describeModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString()} tokens of context`;
  $("mode").options[1].disabled = !model.chat;
  $("mode").value = model.chat ? "chat" : "text";
  showError("");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0];
    }
  }
  throw new Error("The server stopped before the text was finished.");
}

// Each token of a piece, with the characters that it completes and the likeliest others.
function tokensOf({ text, logprobs }, decoder) {
  if (logprobs.content) {
    return logprobs.content.map(({ token, logprob, bytes, top_logprobs }) => ({
      token,
      logprob,
      text: decoder.decode(Uint8Array.from(bytes), { stream: true }),
      top: new Map([...top_logprobs.map((each) => [each.token, each.logprob]), [token, logprob]]),
    }));
  }
  const characters = [...text];
  const starts = logprobs.text_offset.map((offset) => offset - logprobs.text_offset[0]);
  return logprobs.tokens.map((token, index) => ({
    token,
    logprob: logprobs.token_logprobs[index],
    text: characters.slice(starts[index], starts[index + 1]).join(""),
    top: new Map(Object.entries(logprobs.top_logprobs[index])),
  }));
}

function showAlternatives({ token, top }) {
  const rows = [...top].sort((one, other) => other[1] - one[1]).map(([name, logprob]) => {
    const row = element("tr", "", name === token ? "chosen" : "");
    row.append(element("td", JSON.stringify(name)), element("td", percent(logprob)));
    return row;
  });
  $("alternatives").tBodies[0].replaceChildren(...rows);
}

function showToken(token) {
  const band = [0.01, 0.1, 0.5].filter((edge) => Math.exp(token.logprob) >= edge).length;
  const span = element("span", token.text, `token p${band}`);
  span.title = percent(token.logprob);
  span.onpointerenter = () => showAlternatives(token);
  $("output").append(span);
}

async function generate() {
  const chat = $("mode").value === "chat";
  const prompt = $("prompt").value || $("prompt").placeholder;
  const body = chat ? { messages: [{ role: "user", content: prompt }], logprobs: true, top_logprobs: 5 } : { prompt, logprobs: 5 };
  for (const name of ["max_tokens", "temperature", "top_p", "seed"]) {
    if ($(name).value) body[name] = Number($(name).value);
  }
  $("output").replaceChildren(element("span", chat ? "" : prompt, "prompt"));
  $("alternatives").tBodies[0].replaceChildren();
  $("status").textContent = "Waiting…";
  controller = new AbortController();
  const started = performance.now();
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal: controller.signal };
  const decoder = new TextDecoder();
  let count = 0;
  for await (const choice of events(await call(chat ? "v1/chat/completions" : "v1/completions", options))) {
    const tokens = tokensOf(choice, decoder);
    tokens.forEach(showToken);
    count += tokens.length;
    const ending = { stop: " · finished", length: " · reached the limit" }[choice.finish_reason] ?? "";
    $("status").textContent = `${count} tokens · ${((1000 * count) / (performance.now() - started)).toFixed(1)} a second${ending}`;
  }
}

function setBusy(busy) {
  $("generate").disabled = busy;
  $("stop").disabled = !busy;
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  showError("");
  setBusy(true);
  try {
    await generate();
  } catch (error) {
    const stopped = error.name === "AbortError";
    $("status").textContent = stopped ? "Stopped" : "";
    if (!stopped) showError(error instanceof TypeError ? "The server cannot be reached." : error.message);
  }
  setBusy(false);
};
$("stop").onclick = () => controller.abort();
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
};
$("key").onchange = () => describeModel().catch((error) => showError(error.message));
$("key").onchange();
