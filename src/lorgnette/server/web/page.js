// The form: choosing a file and some models, and starting and stopping their comparison.

import { request } from "./api.js";
import { Comparison } from "./comparison.js";
import { cloneTemplate, find, notify } from "./dom.js";

let chosenFile = null;
let currentComparison = null;

function chooseFile(files) {
  if (files.length === 0) return;
  chosenFile = files[0];
  const kilobytes = Math.ceil(chosenFile.size / 1000).toLocaleString();
  find("#file-name").textContent = chosenFile.name;
  find("#file-hint").textContent = `${kilobytes} kB · choose, drop or paste another`;
  notify(files.length > 1 ? "One file is read at a time, so the first was taken." : "");
  showResults();
}

/** Results never stand under another file's name. They are kept until the next press of Read. */
function showResults() {
  if (!currentComparison) return;
  const readFile = currentComparison.fields.file;
  find("#results").hidden = readFile !== chosenFile;
  find("#set-aside").hidden = readFile === chosenFile;
  find("#set-aside span").textContent =
    `Press Read for the new file. That replaces the reading of ${readFile.name}.`;
}

function goBackToResults() {
  chooseFile([currentComparison.fields.file]);
  find(".primary").focus(); // The button that had the focus is now hidden.
}

function onFileInput(event) {
  chooseFile(event.target.files);
  event.target.value = ""; // Or the browser would report no change if the file is chosen again.
}

function onLeave(event) {
  if (currentComparison?.isUnsaved) event.preventDefault(); // The browser then asks the user.
}

function onPaste(event) {
  // Office programs add a picture of any text that is copied, and that is not meant as the file.
  const hasText = event.clipboardData.types.includes("text/plain");
  if (hasText && event.target.matches?.(".fields input")) return;
  chooseFile(event.clipboardData.files);
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") chooseFile(event.dataTransfer.files);
}

/** The fields that /v1/convert takes. An empty one is left to its default. */
function formFields(models) {
  const pages = find("#pages").value.trim();
  return {
    file: chosenFile,
    prompt: find("#prompt").value.trim(),
    pages: pages.toLowerCase() === "all" ? "" : pages,
    password: find("#password").value,
    comments: find("#comments").checked,
    // Repairs from the PDF's own text would hide how the models differ.
    model_text: models.length > 1,
  };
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
  currentComparison?.discard();
  const comparison = new Comparison(formFields(models), models);
  currentComparison = comparison;
  showResults();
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

find("#file").onchange = onFileInput;
find("#set-aside button").onclick = goBackToResults;
find("#stop").onclick = () => currentComparison.stop();
find("#form").onsubmit = onSubmit;
window.addEventListener("beforeunload", onLeave);
document.addEventListener("paste", onPaste);
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag);

try {
  await listModels();
} catch (error) {
  notify(`The models could not be listed. ${error.message}`);
}
