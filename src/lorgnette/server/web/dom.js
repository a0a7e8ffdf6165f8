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
  const next = [...parent.children].find((other) => Number(other.dataset.position) > position);
  parent.insertBefore(node, next ?? null);
}

export function notify(message) {
  find("#notice").textContent = message;
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    notify("The browser refused to copy, as it does without https or localhost. Use Download.");
    return;
  }
  button.textContent = "Copied";
  setTimeout(() => {
    button.textContent = "Copy";
  }, COPIED_MILLISECONDS);
}

export function download(text, fileName) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_MILLISECONDS);
}
