// Small helpers for the page's elements.

const COPIED_MILLISECONDS = 1500;
const DOWNLOAD_MILLISECONDS = 60_000; // The browser must have started the download by then.

export function find(selector, within = document) {
  return within.querySelector(selector);
}

export function cloneTemplate(id) {
  return find(`template#${id}`).content.firstElementChild.cloneNode(true);
}

/** Inserts a node among siblings that are sorted by their position. */
export function insertInOrder(node, position, parent) {
  node.dataset.position = position;
  let previous = parent.lastElementChild;
  while (previous && Number(previous.dataset.position) > position) {
    previous = previous.previousElementSibling;
  }
  if (previous) previous.after(node);
  else parent.prepend(node);
}

/** Gives a text like "1 page" or "3 pages". */
export function countOf(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function notify(message) {
  find("#notice").textContent = message;
}

/** Returns whether the text is on the clipboard. */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    notify("The browser refused to copy, as it does without https or localhost. Use Download.");
    return false;
  }
  button.textContent = "Copied";
  setTimeout(() => {
    button.textContent = "Copy";
  }, COPIED_MILLISECONDS);
  return true;
}

export function download(text, fileName) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_MILLISECONDS);
}
