// The form: choosing a file and some models, and starting and stopping their comparison.

import { request } from "./api.js";
import { cloneTemplate, find, notify } from "./dom.js";
import { Comparison } from "./reading.js";

let chosenFile = null;
let currentComparison = null;

function chooseFile(files) {
  if (files.length === 0) return;
  chosenFile = files[0];
  const kilobytes = Math.ceil(chosenFile.size / 1000).toLocaleString();
  find("#file-name").textContent = chosenFile.name;
  find("#file-hint").textContent = `${kilobytes} kB · choose, drop or paste another`;
  notify(files.length > 1 ? "One file is read at a time, so the first was taken." : "");
}

function onPaste(event) {
  // Office programs add a picture of any text that is copied, and that is not meant as the file.
  const hasText = event.clipboardData.types.includes("text/plain");
  if (hasText && event.target === find("#prompt")) return;
  chooseFile(event.clipboardData.files);
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") chooseFile(event.dataTransfer.files);
}

async function onSubmit(event) {
  event.preventDefault();
  const models = [...document.querySelectorAll("#models :checked")].map((box) => box.value);
  if (!chosenFile) {
    notify("Choose a PDF or an image first.");
    return;
  }
  if (models.length === 0) {
    notify("Choose at least one model.");
    return;
  }
  notify("");
  currentComparison?.stop();
  const prompt = find("#prompt").value.trim();
  const pages = find("#range").value.trim();
  // Repairs from the PDF's own text would hide how the models differ.
  const fields = { file: chosenFile, prompt, pages, model_text: models.length > 1 };
  const comparison = new Comparison(fields, models);
  currentComparison = comparison;
  const stopButton = find("#stop");
  stopButton.disabled = false;
  await comparison.start();
  if (currentComparison !== comparison) return; // A later press of Read has taken over.
  // A disabled button loses the keyboard's focus, so the focus moves to Read first.
  if (document.activeElement === stopButton) find(".primary").focus();
  stopButton.disabled = true;
}

async function listModels() {
  const response = await request("v1/models");
  const [base, ...others] = (await response.json()).data;
  // The others that have no parent are only further names for the base model.
  const adapters = others.filter((model) => model.parent);
  for (const model of [base, ...adapters]) {
    const node = cloneTemplate("model");
    find("input", node).value = model.id;
    find("input", node).checked = model === base;
    find(".name", node).textContent = model.id;
    find("small", node).textContent = model === base ? "base" : "adapter";
    find("#models").append(node);
  }
}

find("#file").onchange = (event) => chooseFile(event.target.files);
find("#stop").onclick = () => currentComparison.stop();
find("#form").onsubmit = onSubmit;
document.addEventListener("paste", onPaste);
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag);

try {
  await listModels();
} catch (error) {
  notify(`The models could not be listed. ${error.message}`);
}
