// Sends a document to /v1/convert once for each model, and shows the pages as they arrive.

import { readEvents, request } from "./api.js";
import { cloneTemplate, copy, download, find, insertInOrder } from "./dom.js";

// A browser opens only six connections to a host, for all its tabs together, and a stream holds one
// until it ends.
const STREAMS_AT_ONCE = 4;
const UNFINISHED = "not read to its end";

/** One press of Read: a document, its pages, and a run for each model. */
export class Comparison {
  controller = new AbortController();
  pageNodes = new Map();

  /** `fields` are those of the form that /v1/convert takes. */
  constructor(fields, models) {
    this.fields = fields;
    this.runs = models.map((model) => new Run(this, model));
    find("#runs").replaceChildren(...this.runs.map((run) => run.node));
    find("#pages").replaceChildren();
  }

  async start() {
    const waiting = [...this.runs];
    const takeRuns = async () => {
      while (waiting.length > 0) await waiting.shift().start();
    };
    await Promise.all(Array.from({ length: STREAMS_AT_ONCE }, takeRuns));
  }

  stop() {
    this.controller.abort();
  }

  /** A page's node is made when its first event comes, since a document may have thousands. */
  pageNode(number) {
    if (!this.pageNodes.has(number)) {
      const node = cloneTemplate("page");
      find("h2", node).textContent = `Page ${number}`;
      find("img", node).alt = `Page ${number} of ${this.fields.file.name}`;
      insertInOrder(node, number, find("#pages"));
      this.pageNodes.set(number, node);
    }
    return this.pageNodes.get(number);
  }
}

/** One model's reading of the document. */
class Run {
  node = cloneTemplate("run");
  answers = new Map(); // by page number
  pageNumbers = [];
  finishedPages = 0;

  constructor(comparison, model) {
    this.comparison = comparison;
    this.model = model;
    this.node.ariaLabel = model;
    find(".name", this.node).textContent = model;
    find(".copy", this.node).onclick = (event) => copy(this.markdown(), event.target);
    find(".download", this.node).onclick = () => download(this.markdown(), this.fileName());
    this.showStatus("Waiting for its turn");
  }

  async start() {
    const signal = this.comparison.controller.signal;
    const fields = { ...this.comparison.fields, model: this.model, stream: true, preview: true };
    const body = new FormData();
    for (const [name, value] of Object.entries(fields)) {
      if (value) body.set(name, value);
    }
    this.showStatus("Sending the file");
    try {
      const response = await request("v1/convert", { method: "POST", body, signal });
      for await (const event of readEvents(response)) {
        signal.throwIfAborted();
        this.handle(event);
      }
      this.showStatus("Done");
    } catch (error) {
      this.showStatus(signal.aborted ? "Stopped" : "Failed");
      if (!signal.aborted) find(".error", this.node).textContent = error.message;
      for (const answer of this.answers.values()) {
        if (!answer.isFinished) endAnswer(answer, [UNFINISHED]);
      }
    }
  }

  handle(event) {
    if (event.type === "document") this.pageNumbers = event.pages;
    if (event.type === "image") this.showImage(event);
    if (event.type === "partial") this.showText(event);
    if (event.type === "page") this.finishPage(event);
    this.showStatus(`Reading: ${this.finishedPages} of ${this.pageNumbers.length} done`);
  }

  showStatus(status) {
    find(".status", this.node).textContent = status;
  }

  showImage(event) {
    const image = find("img", this.comparison.pageNode(event.page));
    if (image.hidden) {
      image.src = event.url;
      image.hidden = false;
    }
    this.answer(event.page); // This shows the model's card, marked as busy.
  }

  showText(event) {
    const answer = this.answer(event.page);
    answer.markdown = event.markdown;
    // The server has escaped all of the document's text, in documents/output/html.py.
    find(".markdown", answer.node).innerHTML = event.html;
    for (const button of this.node.querySelectorAll("button")) button.disabled = false;
  }

  finishPage(event) {
    this.showText(event);
    const answer = this.answer(event.page);
    if (!event.html) find(".markdown", answer.node).innerHTML = "<p><em>No text.</em></p>";
    answer.markdown = event.markdown_with_problems;
    answer.isFinished = true;
    endAnswer(answer, event.problems);
    this.finishedPages += 1;
  }

  answer(number) {
    if (!this.answers.has(number)) {
      const node = cloneTemplate("answer");
      find(".name", node).textContent = this.model;
      const cards = find(".answers", this.comparison.pageNode(number));
      insertInOrder(node, this.comparison.runs.indexOf(this), cards);
      this.answers.set(number, { node, markdown: "", isFinished: false });
    }
    return this.answers.get(number);
  }

  /** The whole document so far, with a comment for each page that has not been finished. */
  markdown() {
    const parts = [];
    for (const number of this.pageNumbers) {
      const answer = this.answers.get(number);
      if (answer?.markdown) parts.push(answer.markdown);
      if (answer?.isFinished) continue;
      parts.push(`<!-- lorgnette: page ${number}: ${answer ? UNFINISHED : "not read"} -->`);
    }
    return parts.join("\n\n") + "\n";
  }

  fileName() {
    const stem = this.comparison.fields.file.name.replace(/\.\w+$/, "");
    const shortModelName = this.model.split("/").pop();
    return `${stem}.${shortModelName}.md`;
  }
}

function endAnswer(answer, problems) {
  answer.node.ariaBusy = "false";
  const lines = problems.map((problem) => `Problem: ${problem}`);
  find(".problem", answer.node).textContent = lines.join("\n");
}
