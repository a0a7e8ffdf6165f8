// One model's reading of the document, from its request to /v1/convert until it is saved.

import { UNFINISHED } from "./answer.js";
import { readEvents, request } from "./api.js";
import { cloneTemplate, copy, countOf, download, find } from "./dom.js";

// The fields of /v1/convert that are typed into a box, whose id is the field's name.
const TYPED_FIELDS = ["pages", "password", "prompt"];

export class Run {
  node = cloneTemplate("run");
  answers = new Map(); // by page number
  pageNumbers = [];
  finishedPages = 0;
  fileProblems = [];
  wholeMarkdown = ""; // as the command writes it, with what is joined across pages
  isComplete = false;
  isUnsaved = false;

  constructor(comparison, model) {
    this.comparison = comparison;
    this.model = model;
    this.node.ariaLabel = model;
    find(".name", this.node).textContent = model;
    find(".copy", this.node).onclick = async (event) => {
      if (await copy(this.markdown(), event.target)) this.isUnsaved = false;
    };
    find(".download", this.node).onclick = () => {
      download(this.markdown(), this.fileName());
      this.isUnsaved = false;
    };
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
      this.isComplete = true;
      this.showVerdict();
    } catch (error) {
      this.endEarly(signal.aborted ? null : error);
    }
  }

  /** Without an error, the user has stopped it. */
  endEarly(error) {
    let status = error ? "Failed" : "Stopped";
    if (this.pageNumbers.length > 0) status += ` after ${this.progress()}`;
    this.showStatus(status, { warns: true });
    for (const answer of this.answers.values()) {
      if (answer.isFinished) continue;
      answer.abandon();
      this.comparison.review(answer);
    }
    if (!error) return;
    const message = find(".error", this.node);
    message.textContent = error.message;
    if (TYPED_FIELDS.includes(error.field)) find(`#${error.field}`).focus();
    if (this.answers.size === 0) message.scrollIntoView({ block: "nearest" });
  }

  handle(event) {
    if (event.type === "document") this.begin(event);
    if (event.type === "image") this.showImage(event);
    if (event.type === "partial" || event.type === "page") this.showText(event);
    this.showStatus(`Reading: ${this.progress()} finished`);
  }

  begin(event) {
    this.pageNumbers = event.pages;
    this.fileProblems = event.problems;
    const lines = event.problems.map((problem) => `The file ${problem}.`);
    find(".problem", this.node).textContent = lines.join("\n");
  }

  showImage(event) {
    this.comparison.page(event.page).picture.show(event.url, event.rotation);
    this.answer(event.page); // This shows the model's card, marked as busy.
  }

  /** A page that waits for an earlier one is finished twice: by a `partial` event, and in turn. */
  showText(event) {
    const answer = this.answer(event.page);
    if (event.type === "page") this.wholeMarkdown += event.markdown_appended;
    if (event.type === "page" || event.finished) {
      if (!answer.isFinished) this.finishedPages += 1;
      answer.finish(event);
      this.comparison.review(answer);
    } else {
      answer.show(event);
    }
    if (event.markdown) this.isUnsaved = true;
    for (const button of this.node.querySelectorAll("button")) button.disabled = false;
  }

  answer(number) {
    if (!this.answers.has(number)) {
      this.answers.set(number, this.comparison.addAnswer(this, number));
    }
    return this.answers.get(number);
  }

  progress() {
    return `${this.finishedPages} of ${countOf(this.pageNumbers.length, "page")}`;
  }

  showStatus(status, { warns = false } = {}) {
    const node = find(".status", this.node);
    // A screen reader reads the status out whenever it is written.
    if (node.textContent !== status) node.textContent = status;
    node.classList.toggle("warns", warns);
  }

  /** It says "Done" only if there is nothing to check. */
  showVerdict() {
    const answers = [...this.answers.values()];
    const doubtful = answers.filter((answer) => answer.doubts.length > 0).length;
    let warning = "";
    if (!answers.some((answer) => answer.markdown)) {
      warning = doubtful > 0 ? "Nothing could be read" : "No text was found";
    } else if (doubtful > 0 && answers.length === 1) {
      warning = "The page is doubtful";
    } else if (doubtful > 0) {
      warning = `${doubtful} of ${answers.length} pages ${doubtful === 1 ? "is" : "are"} doubtful`;
    } else if (this.fileProblems.length > 0) {
      warning = `Only ${countOf(answers.length, "page")} could be read`;
    }
    this.showStatus(warning || "Done", { warns: warning !== "" });
  }

  /** Says on how many pages it differs from another run, of those that both have finished. */
  showAgreement(other) {
    let compared = 0;
    let differing = 0;
    for (const [number, answer] of this.answers) {
      const theirs = other.answers.get(number);
      if (!answer.isFinished || !theirs?.isFinished) continue;
      compared += 1;
      if (answer.markdown !== theirs.markdown) differing += 1;
    }
    if (compared < 2) return; // The answer for a single page says this itself.
    let text = `Differs from ${other.model} on ${differing} of ${compared} pages`;
    if (differing === 0) text = `Same as ${other.model} on ${compared} pages`;
    find(".agreement", this.node).textContent = text;
  }

  /** Until the run is complete, it is the single pages, with a comment for each unfinished one. */
  markdown() {
    if (this.isComplete) return this.wholeMarkdown;
    const parts = [];
    for (const number of this.pageNumbers) {
      const answer = this.answers.get(number);
      if (answer?.isFinished) {
        parts.push(answer.markdownWithProblems);
      } else {
        parts.push(answer?.markdown);
        parts.push(`<!-- lorgnette: page ${number}: ${answer ? UNFINISHED : "not read"} -->`);
      }
    }
    return parts.filter(Boolean).join("\n\n") + "\n";
  }

  fileName() {
    const stem = this.comparison.fields.file.name.replace(/\.\w+$/, "");
    const shortModelName = this.model.split("/").pop();
    return `${stem}.${shortModelName}.md`;
  }
}
