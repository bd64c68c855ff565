// The page of a diffusion model.
"use strict";
let model;
let stopper;

async function describeModel() {
  [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · ${model.size}`;
  $("prompt-field").hidden = model.prompt === "none";
  $("guidance-field").hidden = model.prompt === "none";
  $("prompt-name").textContent = model.prompt === "class" ? "Class" : "Prompt";
  $("class-names").replaceChildren(...model.classes.map((name) => new Option(name)));
  $("sampler").value = model.defaults.sampler;
  $("steps").placeholder = model.defaults.steps;
  $("guidance").placeholder = model.defaults.guidance;
  showError("");
}

function request(signal) {
  const given = [...new FormData($("form"))].filter(([, value]) => (value instanceof File ? value.name : value));
  const fields = { ...Object.fromEntries(given), stream: true, progress: true };
  if (!(fields.image || fields.mask || fields.strength)) {
    return call("v1/images/generations", { method: "POST", body: JSON.stringify(fields), signal });
  }
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return call("v1/images/edits", { method: "POST", body, signal });
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

function figureOf(encoded, seed) {
  const source = `data:image/png;base64,${encoded}`;
  const isDone = seed !== undefined;
  const figure = element("figure", "", isDone ? "" : "unfinished");
  const caption = element("figcaption", isDone ? "" : "under way");
  if (isDone) caption.append(Object.assign(element("a", `seed ${seed}`), { href: source, download: `${seed}.png` }));
  figure.append(Object.assign(new Image(), { src: source, alt: $("prompt").value || "A generated image" }), caption);
  return figure;
}

async function generate() {
  const started = performance.now();
  const finished = [];
  if (!model) await describeModel();
  for await (const event of eventsOf(await request(stopper.signal))) {
    if (event.error) throw new Error(event.error.message);
    if (event.type.endsWith(".progress")) {
      $("progress").value = event.progress;
      $("status").textContent = `${Math.round(100 * event.progress)}%`;
      $("images").replaceChildren(...event.previews.map((each) => figureOf(each)));
    } else {
      finished.push(figureOf(event.b64_json, event.seed));
      $("images").replaceChildren(...finished);
    }
  }
  if (!finished.length) throw new Error("The server stopped before the images were done.");
  $("status").textContent = `Done in ${((performance.now() - started) / 1000).toFixed(1)} s`;
}

function setBusy(isBusy) {
  $("generate").disabled = isBusy;
  $("stop").disabled = !isBusy;
  $("progress").hidden = !isBusy;
  $("progress").removeAttribute("value");
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  stopper = new AbortController();
  setBusy(true);
  showError("");
  $("status").textContent = "Waiting…";
  try {
    await generate();
  } catch (error) {
    $("status").textContent = stopper.signal.aborted ? "Stopped" : "";
    const isLost = error instanceof TypeError;
    if (!stopper.signal.aborted) showError(isLost ? "The server cannot be reached, or a file is too large." : error.message);
  }
  setBusy(false);
};
$("stop").onclick = () => stopper.abort();
$("forget").onclick = () => {
  for (const id of ["start", "mask", "strength"]) $(id).value = "";
};
$("key").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  $("key").blur();
};
$("key").onchange = () => describeModel().catch((error) => showError(error.message));
$("key").onchange();
