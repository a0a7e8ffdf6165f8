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
    this.box = find(".box", node);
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
    this.rotation = rotation;
    const { naturalWidth: width, naturalHeight: height } = this.image;
    if (width === 0) return; // It is turned once it has loaded.
    const isSideways = rotation % 180 !== 0;
    // The page's security policy forbids style attributes, but not these properties.
    this.sheet.style.setProperty("--ratio", isSideways ? height / width : width / height);
    this.image.style.width = isSideways ? `${(100 * width) / height}%` : "100%";
    this.image.style.rotate = `${rotation}deg`;
  }

  /** `edges` are left, top, right and bottom, as shares of the page once it is so turned. */
  showBox(edges, rotation) {
    this.turn(rotation);
    const [left, top, right, bottom] = edges;
    const insets = [top, 1 - right, 1 - bottom, left];
    this.box.style.inset = insets.map((share) => `${100 * share}%`).join(" ");
    this.box.style.display = "block";
  }

  hideBox() {
    this.box.style.display = "none";
  }
}
