// The page of a model of images or clips.
"use strict";
let model;
let file;
let latest = 0; // Only the newest request's answer is shown.

async function describeModel() {
  [model] = (await (await call("v1/models")).json()).data;
  const classes = model.num_classes ? ` · ${model.num_classes.toLocaleString()} classes` : "";
  $("model").textContent = `${model.id}${classes}`;
  $("labels-field").hidden = !model.reads_text;
  $("invitation").textContent = `Drop ${model.takes === "image" ? "an image" : "a clip"} here, or click to choose one`;
  showError("");
}

function showFile() {
  URL.revokeObjectURL($("preview").firstChild?.src);
  const tag = { video: "video", audio: "audio" }[file.type.split("/")[0]] ?? "img";
  const shown = Object.assign(document.createElement(tag), { src: URL.createObjectURL(file), controls: true, alt: "" });
  shown.onerror = () => shown.remove(); // The server reads kinds of file that a browser cannot show.
  $("preview").replaceChildren(shown);
  $("name").textContent = file.name;
  $("result").hidden = false;
}

function classRow([name, probability]) {
  const row = element("tr", "");
  const bar = element("td", "");
  bar.append(Object.assign(document.createElement("meter"), { value: probability }));
  row.append(element("td", name), bar, element("td", `${(100 * probability).toFixed(1)}%`));
  return row;
}

async function ask() {
  const labels = $("labels").value.trim();
  const body = new FormData();
  body.append("file", file);
  if (!labels && !model.num_classes) {
    const [{ embedding }] = (await (await call("v1/embeddings", { method: "POST", body })).json()).data;
    const start = embedding.slice(0, 4).map((value) => value.toFixed(3)).join(", ");
    const advice = model.reads_text ? " Give labels to classify it." : "";
    return { rows: [], text: `Its embedding has ${embedding.length} numbers: ${start}, …${advice}` };
  }
  body.append("top", 5);
  if (labels) body.append("labels", labels);
  const started = performance.now();
  const [{ top }] = (await (await call("v1/classify", { method: "POST", body })).json()).predictions;
  const likeliest = Object.entries(top).sort((one, other) => other[1] - one[1]);
  return { rows: likeliest.map(classRow), text: `${Math.round(performance.now() - started)} ms` };
}

async function run() {
  if (!file) return;
  const own = ++latest;
  $("classes").tBodies[0].replaceChildren();
  $("status").textContent = "Waiting…";
  showError("");
  try {
    if (!model) await describeModel();
    const { rows, text } = await ask();
    if (own !== latest) return;
    $("classes").tBodies[0].replaceChildren(...rows);
    $("status").textContent = text;
  } catch (error) {
    if (own !== latest) return;
    $("status").textContent = "";
    showError(error instanceof TypeError ? "The server cannot be reached, or the file is too large for it." : error.message);
  }
}

function choose(files) {
  if (!files.length) return;
  [file] = files;
  showFile();
  run();
}

document.ondragover = (event) => {
  event.preventDefault();
  $("drop").classList.add("over");
};
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  $("drop").classList.remove("over");
  choose(event.dataTransfer.files);
};
$("file").onchange = () => choose($("file").files);
$("labels").onchange = run;
$("form").onsubmit = (event) => event.preventDefault();
$("key").onchange = () => describeModel().then(run, (error) => showError(error.message));
$("key").onchange();
