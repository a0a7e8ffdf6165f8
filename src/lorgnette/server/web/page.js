import { render } from "./markdown.js";

// A browser opens six connections to a host, for all its tabs together, and a stream holds one until it ends.
const STREAMS = 4;

const $ = (selector, within = document) => within.querySelector(selector);
const clone = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);
// fetch refuses a URL with a password in it, which a relative one would inherit.
const address = (path) => new URL(path, location.origin + location.pathname);

let file = null;
let job = null;

/** One press of Read: a document, its pages, and a run for each model. */
class Job {
  controller = new AbortController();
  pages = new Map();

  constructor(fields, models) {
    this.fields = fields;
    this.runs = models.map((model) => new Run(this, model));
    $("#runs").replaceChildren(...this.runs.map((run) => run.node));
    $("#pages").replaceChildren();
  }

  async start() {
    const waiting = [...this.runs];
    await Promise.all(Array.from({ length: STREAMS }, async () => {
      while (waiting.length) await waiting.shift().start();
    }));
  }

  /** Made at the first news of it, since a document may have thousands. */
  page(number) {
    if (!this.pages.has(number)) {
      const node = clone("page");
      $("h2", node).textContent = `Page ${number}`;
      $("img", node).alt = `Page ${number} of ${this.fields.file.name}`;
      insert(node, number, $("#pages"));
      this.pages.set(number, node);
    }
    return this.pages.get(number);
  }
}

/** One model's reading of the document. */
class Run {
  node = clone("run");
  answers = new Map();
  done = 0;

  constructor(job, model) {
    Object.assign(this, { job, model });
    $(".name", this.node).textContent = this.node.ariaLabel = model;
    $(".copy", this.node).onclick = (event) => copy(this.markdown(), event.target);
    $(".download", this.node).onclick = () => {
      download(this.markdown(), `${job.fields.file.name.replace(/\.\w+$/, "")}.${model.split("/").pop()}.md`);
    };
    this.say("Waiting for its turn");
  }

  say(status) {
    $(".status", this.node).textContent = status;
  }

  async start() {
    const { signal } = this.job.controller, body = new FormData();
    const fields = { ...this.job.fields, model: this.model, stream: true, preview: true };
    for (const [name, value] of Object.entries(fields)) if (value) body.set(name, value);
    this.say("Sending the file");
    try {
      for await (const event of events(await request("v1/convert", { method: "POST", body, signal }))) {
        signal.throwIfAborted();
        this.take(event);
      }
      this.say("Done");
    } catch (error) {
      this.say(signal.aborted ? "Stopped" : "Failed");
      if (!signal.aborted) $(".error", this.node).textContent = error.message;
      for (const answer of this.answers.values()) {
        if (answer.node.ariaBusy === "true") this.finish(answer, answer.problems);
      }
    }
  }

  take(event) {
    if (event.type === "document") this.numbers = event.pages;
    if (event.type === "image") {
      const image = $("img", this.job.page(event.page));
      if (image.hidden) Object.assign(image, { src: event.url, hidden: false });
      this.answer(event.page);
    }
    if (event.type === "partial" || event.type === "page") {
      const answer = this.answer(event.page);
      answer.markdown = event.markdown;
      $(".markdown", answer.node).replaceChildren(...render(event.markdown));
      for (const button of this.node.querySelectorAll("button")) button.disabled = false;
      if (event.type === "partial") return;
      if (!event.markdown) $(".markdown", answer.node).append(...render("*No text.*"));
      this.finish(answer, event.problems);
      this.done++;
    }
    this.say(`Reading: ${this.done} of ${this.numbers.length} done`);
  }

  answer(number) {
    if (!this.answers.has(number)) {
      const node = clone("answer");
      $(".name", node).textContent = this.model;
      insert(node, this.job.runs.indexOf(this), $(".answers", this.job.page(number)));
      this.answers.set(number, { node, markdown: "", problems: ["not read to its end"] });
    }
    return this.answers.get(number);
  }

  finish(answer, problems) {
    answer.problems = problems;
    answer.node.ariaBusy = "false";
    $(".problem", answer.node).textContent = problems.map((problem) => `Problem: ${problem}`).join("\n");
  }

  /** As /v1/convert composes it, with a comment wherever something is missing. */
  markdown() {
    const parts = this.numbers.flatMap((number) => {
      const { markdown, problems } = this.answers.get(number) ?? { problems: ["not read"] };
      return [markdown, ...problems.map((text) => `<!-- lorgnette: page ${number}: ${text.replaceAll("-->", "-- >")} -->`)];
    });
    return `${parts.filter(Boolean).join("\n\n")}\n`;
  }
}

function insert(node, place, parent) {
  node.dataset.place = place;
  parent.insertBefore(node, [...parent.children].find((other) => other.dataset.place > place) ?? null);
}

async function request(path, options) {
  const response = await fetch(address(path), options).catch(() => {
    throw new Error("The request did not get through. Check that the server is running and the file is not too large.");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // a proxy's is not JSON
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}. Try again.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke off before the answer was complete. Try again.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch {
    notify("The browser refused to copy, as it does without https or localhost. Use Download.");
  }
}

function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function notify(message) {
  $("#notice").textContent = message;
}

function choose(files) {
  if (!files.length) return;
  [file] = files;
  $("#file-name").textContent = file.name;
  $("#file-hint").textContent = `${Math.ceil(file.size / 1000).toLocaleString()} kB · choose, drop or paste another`;
  notify(files.length > 1 ? "One file is read at a time, so the first was taken." : "");
}

$("#file").onchange = (event) => choose(event.target.files);
document.addEventListener("paste", ({ target, clipboardData }) => {
  // Office programs add a picture of the text that was copied.
  if (target !== $("#prompt") || !clipboardData.types.includes("text/plain")) choose(clipboardData.files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") choose(event.dataTransfer.files);
  });
}

$("#stop").onclick = () => job.controller.abort();
$("#form").onsubmit = async (event) => {
  event.preventDefault();
  const models = [...document.querySelectorAll("#models :checked")].map((box) => box.value);
  if (!file) return notify("Choose a PDF or an image first.");
  if (!models.length) return notify("Choose at least one model.");
  notify("");
  job?.controller.abort();
  const mine = (job = new Job({ file, prompt: $("#prompt").value.trim(), pages: $("#range").value.trim() }, models));
  $("#stop").disabled = false;
  await mine.start();
  if (job !== mine) return;
  if (document.activeElement === $("#stop")) $(".primary").focus();
  $("#stop").disabled = true;
};

try {
  const { data } = await (await request("v1/models")).json();
  // Further names without a parent are aliases of the first.
  for (const { id, parent } of data.filter((model, place) => model.parent || !place)) {
    const node = clone("model");
    Object.assign($("input", node), { value: id, checked: !parent });
    $(".name", node).textContent = id;
    $("small", node).textContent = parent ? "adapter" : "base";
    $("#models").append(node);
  }
} catch (error) {
  notify(`The models could not be listed. ${error.message}`);
}
