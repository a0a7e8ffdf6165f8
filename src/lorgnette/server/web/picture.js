// A page's picture, which is turned upright and shows the box of a block.

import { find } from "./dom.js";

export class Picture {
  rotation = 0; // the degrees clockwise by which it is turned
  hasImage = false;

  constructor(node, number, fileName) {
    this.node = node;
    this.frame = find(".frame", node);
    this.sheet = find(".sheet", node);
    this.image = find("img", node);
    // Scrolling to the block that has the focus may bring another under a resting mouse.
    this.boxes = { pointer: find(".box.pointer", node), focus: find(".box.focus", node) };
    this.enlargeButton = find(".enlarge", node);
    find("h2", node).textContent = `Page ${number}`;
    this.image.alt = `Page ${number} of ${fileName}`;
    this.enlargeButton.popoverTargetElement = this.frame;
    find(".close", node).popoverTargetElement = this.frame;
  }

  /** Each model's run sends the same image, and only the first counts. */
  show(url, rotation) {
    if (this.hasImage) return;
    this.hasImage = true;
    this.rotation = rotation;
    this.image.onload = () => {
      this.turn(this.rotation);
      this.frame.hidden = false;
      this.enlargeButton.hidden = false;
    };
    this.image.src = url;
  }

  turn(rotation) {
    if (rotation !== this.rotation) Object.keys(this.boxes).forEach((by) => this.hideBox(by));
    this.rotation = rotation;
    const { naturalWidth: width, naturalHeight: height } = this.image;
    if (width === 0) return; // It is turned once it has loaded.
    const isSideways = rotation % 180 !== 0;
    // The page's security policy forbids style attributes, but not these properties.
    this.sheet.style.setProperty("--ratio", isSideways ? height / width : width / height);
    this.image.style.width = isSideways ? `${(100 * width) / height}%` : "100%";
    this.image.style.rotate = `${rotation}deg`;
  }

  /**
   * `by` is "pointer" or "focus". `edges` are left, top, right and bottom, as shares of the page
   * once it is turned by `rotation`.
   */
  showBox(by, edges, rotation) {
    this.turn(rotation);
    const [left, top, right, bottom] = edges;
    const insets = [top, 1 - right, 1 - bottom, left];
    this.boxes[by].style.inset = insets.map((share) => `${100 * share}%`).join(" ");
    this.boxes[by].style.display = "block";
  }

  hideBox(by) {
    this.boxes[by].style.display = "none";
  }
}
