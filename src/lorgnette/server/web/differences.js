// Marks the words in which the answers for one page differ.

import { diff } from "./diff.js";
import { countOf } from "./dom.js";

// It also knows the words of scripts that have no spaces, and keeps a number like 1,234.5 whole.
const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });
const NOT_THE_ANSWER = ".doubt, .remark";
const ENDS_A_WORD = "br, div, p, li, td, th";

/** Compares each finished answer with the first, and says on each how it relates to the others. */
export function markDifferences(answers) {
  if (answers.length < 2) return;
  for (const answer of answers) removeMarks(answer.content);
  const [first, ...others] = answers;
  const firstWords = wordsOf(first.content);
  const unshared = new Set(); // the words of the first answer that some other lacks
  for (const answer of others) {
    const twin = answers.find((other) => other.markdown === answer.markdown);
    if (twin === first) {
      answer.showAgreement(`Same as ${first.model}`);
      continue;
    }
    const words = wordsOf(answer.content);
    const edits = diff(firstWords.map(keyOf), words.map(keyOf));
    for (const index of edits?.onlyFirst ?? []) unshared.add(firstWords[index]);
    const own = new Set(edits?.onlySecond.map((index) => words[index]));
    mark(words.filter((word) => own.has(word)));
    const sameAsTwin = twin === answer ? "" : `Same as ${twin.model}. `;
    answer.showAgreement(sameAsTwin + describe(edits, first.model));
  }
  mark(firstWords.filter((word) => unshared.has(word)));
  if (others.every((answer) => answer.markdown === first.markdown)) {
    const all = answers.length === 2 ? "Both" : `All ${answers.length}`;
    first.showAgreement(`${all} answers are the same`);
  } else {
    first.showAgreement("The others are compared with this one");
  }
}

function describe(edits, model) {
  if (edits === null) return `Differs from ${model} in too many words to mark`;
  const count = Math.max(edits.onlyFirst.length, edits.onlySecond.length);
  if (count === 0) return `The same words as ${model}, in another layout or style`;
  return `Differs from ${model} in ${countOf(count, "word")}`;
}

function keyOf(word) {
  return word.key;
}

/** A word has a `key` to compare, and `parts`: a formula, or stretches of text nodes. */
function wordsOf(content) {
  const words = [];
  let nodes = []; // The text of these is unbroken, though its style may change within a word.
  const endText = () => {
    for (const word of wordsOfText(nodes)) words.push(word);
    nodes = [];
  };
  const visit = (node) => {
    if (node.nodeType === Node.TEXT_NODE) {
      nodes.push(node);
    } else if (node.localName === "math") {
      endText();
      words.push({ key: node.innerHTML, parts: [{ node }] });
    } else if (!node.matches(NOT_THE_ANSWER)) {
      if (node.matches(ENDS_A_WORD)) endText();
      node.childNodes.forEach(visit);
    }
  };
  visit(content);
  endText();
  return words;
}

function* wordsOfText(nodes) {
  let nodeIndex = 0;
  let offset = 0; // in that node
  for (const { segment } of segmenter.segment(nodes.map((node) => node.data).join(""))) {
    const parts = [];
    let missing = segment.length;
    while (missing > 0) {
      const node = nodes[nodeIndex];
      const end = Math.min(node.length, offset + missing);
      parts.push({ node, start: offset, end });
      missing -= end - offset;
      offset = end;
      if (offset === node.length) {
        nodeIndex++;
        offset = 0;
      }
    }
    if (segment.trim()) yield { key: segment, parts };
  }
}

/** Takes words in their order. Marking splits a text node, so it goes from the last backwards. */
function mark(words) {
  for (const { node, start, end } of words.flatMap((word) => word.parts).reverse()) {
    let marked = node;
    if (node.nodeType === Node.TEXT_NODE) {
      node.splitText(end);
      marked = node.splitText(start);
    }
    const wrapper = document.createElement("mark");
    wrapper.className = "differs";
    marked.replaceWith(wrapper);
    wrapper.append(marked);
  }
}

function removeMarks(content) {
  for (const wrapper of content.querySelectorAll(".differs")) {
    wrapper.replaceWith(...wrapper.childNodes);
  }
  content.normalize();
}
