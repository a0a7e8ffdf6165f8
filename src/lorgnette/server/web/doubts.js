// The list that leads to each doubtful page and block.

import { cloneTemplate, find, insertInOrder } from "./dom.js";

export class DoubtList {
  entries = new Map(); // by answer

  constructor(models) {
    this.models = models;
    find("#doubts").hidden = true;
    find("#doubts ul").replaceChildren();
  }

  /** Lists an answer's doubts in place of those that it had, in the order of the pages. */
  update(answer) {
    const list = find("#doubts ul");
    for (const node of this.entries.get(answer) ?? []) node.remove();
    const nodes = answer.doubts.map((doubt) => this.entry(answer, doubt));
    this.entries.set(answer, nodes);
    const position = answer.number * this.models.length + this.models.indexOf(answer.model);
    for (const node of nodes) insertInOrder(node, position, list);
    find("#doubts").hidden = list.childElementCount === 0;
  }

  entry(answer, doubt) {
    const node = cloneTemplate("doubt");
    const whose = this.models.length > 1 ? `, ${answer.model}` : "";
    find("b", node).textContent = `Page ${answer.number}${whose}`;
    find("span", node).textContent = doubt.text;
    find("a", node).onclick = (event) => {
      event.preventDefault();
      answer.goTo(doubt.block);
    };
    return node;
  }
}
