// One press of Read: a document, a run for each model, and their answers side by side.

import { Answer } from "./answer.js";
import { markDifferences } from "./differences.js";
import { cloneTemplate, find, insertInOrder } from "./dom.js";
import { DoubtList } from "./doubts.js";
import { Picture } from "./picture.js";
import { Run } from "./run.js";

// A browser opens only six connections to a host, for all its tabs together, and a stream holds one
// until it ends.
const STREAMS_AT_ONCE = 4;

export class Comparison {
  controller = new AbortController();
  pages = new Map(); // the `node` and the `picture` of each, by its number
  isRunning = false;
  isReplaced = false; // whether a later comparison has taken its place on the page

  /** `fields` are those of the form that /v1/convert takes. */
  constructor(fields, models) {
    this.fields = fields;
    this.runs = models.map((model) => new Run(this, model));
    this.doubts = new DoubtList(models);
    find("#results").dataset.answers = Math.min(models.length, 3);
    find("#runs").replaceChildren(...this.runs.map((run) => run.node));
    find("#sections").replaceChildren();
  }

  /** Whether leaving the page would lose something that the user has not copied or downloaded. */
  get isUnsaved() {
    return this.isRunning || this.runs.some((run) => run.isUnsaved);
  }

  async start() {
    const waiting = [...this.runs];
    const takeRuns = async () => {
      while (waiting.length > 0) await waiting.shift().start();
    };
    this.isRunning = true;
    await Promise.all(Array.from({ length: STREAMS_AT_ONCE }, takeRuns));
    this.isRunning = false;
  }

  stop() {
    this.controller.abort();
  }

  /** Its runs end a little later, and must not write into the list of the next comparison then. */
  discard() {
    this.isReplaced = true;
    this.stop();
  }

  /** A page's node is made when its first event comes, since a document may have thousands. */
  page(number) {
    if (!this.pages.has(number)) {
      const node = cloneTemplate("page");
      insertInOrder(node, number, find("#sections"));
      const picture = new Picture(find(".picture", node), number, this.fields.file.name);
      this.pages.set(number, { node, picture });
      if (this.pages.size === 1) bringIntoSight(node);
    }
    return this.pages.get(number);
  }

  addAnswer(run, number) {
    const { node, picture } = this.page(number);
    const answer = new Answer(run.model, number, picture);
    insertInOrder(answer.node, this.runs.indexOf(run), find(".answers", node));
    return answer;
  }

  /** Called whenever an answer has been finished or abandoned. */
  review(answer) {
    if (this.isReplaced) return;
    this.doubts.update(answer);
    const answers = this.runs.map((run) => run.answers.get(answer.number));
    const finished = answers.filter((each) => each?.isFinished);
    if (finished.length > 0) answer.picture.turn(finished[0].rotation);
    markDifferences(finished);
    for (const run of this.runs.slice(1)) run.showAgreement(this.runs[0]);
  }
}

/** On a phone the form and the runs fill the screen, and the answer would start below it. */
function bringIntoSight(pageNode) {
  if (getComputedStyle(pageNode).display !== "grid") pageNode.scrollIntoView();
}
