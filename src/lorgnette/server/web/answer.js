// One model's answer for one page.

import { cloneTemplate, find } from "./dom.js";

export const UNFINISHED = "not read to its end";

export class Answer {
  node = cloneTemplate("answer");
  content = find(".markdown", this.node);
  html = "";
  markdown = "";
  markdownWithProblems = "";
  doubts = []; // Each has its `text`, and the number of its `block`, or null for the whole page.
  rotation = 0; // that of the page on which its boxes lie
  isFinished = false;

  constructor(model, number, picture) {
    this.model = model;
    this.number = number;
    this.picture = picture;
    find(".name", this.node).textContent = model;
    this.content.onpointerover = (event) => this.pointAt("pointer", event.target);
    this.content.onpointerleave = () => picture.hideBox("pointer");
    // A finger leaves as soon as it is lifted, but the block that it touched then has the focus.
    this.content.addEventListener("focusin", (event) => this.pointAt("focus", event.target));
    this.content.addEventListener("focusout", () => picture.hideBox("focus"));
  }

  /** Takes a `partial` or a `page` event. */
  show(event) {
    this.markdown = event.markdown;
    if (event.html === this.html) return;
    this.html = event.html;
    const focused = this.blockAround(document.activeElement)?.dataset.block;
    // The server has escaped all of the document's text, in documents/output/html.py.
    this.content.innerHTML = event.html;
    this.block(focused)?.focus({ preventScroll: true });
  }

  finish(event) {
    this.isFinished = true;
    this.rotation = event.rotation;
    this.markdownWithProblems = event.markdown_with_problems;
    this.show(event);
    this.end(event.doubts);
  }

  /** Says that no more will come of an unfinished answer. */
  abandon() {
    this.end([{ block: null, text: UNFINISHED }]);
  }

  end(doubts) {
    this.doubts = doubts;
    this.node.ariaBusy = "false";
    const ofPage = doubts.filter((doubt) => doubt.block === null);
    const lines = ofPage.map((doubt) => `Problem: ${doubt.text}`);
    find(".problem", this.node).textContent = lines.join("\n");
  }

  showAgreement(text) {
    find(".agreement", this.node).textContent = text;
  }

  /** Brings a block into sight and gives it the focus. For null, that is the whole answer. */
  goTo(blockNumber) {
    const target = this.block(blockNumber) ?? this.node;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
    // For a block near the page's end, that has scrolled the picture away.
    scrollBy(0, Math.min(0, this.picture.node.getBoundingClientRect().top));
  }

  block(number) {
    return find(`[data-block="${number}"]`, this.content);
  }

  blockAround(node) {
    return this.content.contains(node) ? node.closest(".block") : null;
  }

  pointAt(by, node) {
    const edges = this.blockAround(node)?.dataset.box;
    // Until then the model may be reading a half of the page, or the page turned another way.
    if (edges && this.isFinished) {
      this.picture.showBox(by, edges.split(" ").map(Number), this.rotation);
    } else {
      this.picture.hideBox(by);
    }
  }
}
