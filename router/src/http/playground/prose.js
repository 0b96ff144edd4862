// Streamed text in which fenced code becomes code blocks. The fences only choose the element that
// text goes into, so nothing that the model writes is parsed as HTML.

import { copy } from "./clipboard.js";
import { PieceQueue } from "./pieces.js";
import { appendPiece } from "./tokens.js";

const template = document.getElementById("code-block").content.firstElementChild;

// Lists are not parsed, so a fence may open at any indentation, or after a list item's marker.
const OPENING = /^([ \t]*(?:(?:[-+*]|\d{1,9}[.)]) +)?)(`{3,}(?!.*`)|~{3,})(.*)\r?\n?$/;
const CLOSING = /^([ \t]*)(`{3,}|~{3,})\s*$/;
// These match the unfinished lines that more text could turn into those above.
const MAY_OPEN = /^[ \t]*(?:\d{1,9}$|(?:(?:[-+*]|\d{1,9}[.)]) *)?(?:`*$|~*$|```+[^`]*$|~~~))/;
const MAY_CLOSE = /^[ \t]*(?:`*|~*)\s*$/;
// As in CommonMark, a fence that is indented by more than this within its block is code.
const MOST_EXTRA_INDENT = 3;
const FEEDBACK_MS = 2000;

export class Prose {
  #element;
  #held = new PieceQueue();
  #isLineStart = true;
  // The open code block, as {fence, indent, code}.
  #block = null;

  constructor(element) {
    this.#element = element;
  }

  add(piece) {
    this.#held.push(piece);
    let length;
    while ((length = this.#held.text.indexOf("\n") + 1)) {
      this.#showLine(length);
      this.#isLineStart = true;
    }
    if (this.#isLineStart && (this.#block ? MAY_CLOSE : MAY_OPEN).test(this.#held.text)) return;
    this.#showLine(this.#held.text.length);
    this.#isLineStart = false;
  }

  /** Shows what was held back. A block that was never closed stays a block. */
  end() {
    this.#showLine(this.#held.text.length);
  }

  /** Shows the next `length` characters, which are all of one line. */
  #showLine(length) {
    const line = this.#held.text.slice(0, length);
    if (!this.#isLineStart) this.#show(length);
    else if (this.#block) this.#beginCodeLine(line);
    else this.#beginTextLine(line);
  }

  #beginTextLine(line) {
    const [, before, fence, info] = OPENING.exec(line) ?? [];
    if (!fence) return this.#show(line.length);
    const listMarker = before.trimEnd();
    this.#show(listMarker.length);
    this.#held.drop(line.length - listMarker.length);
    const block = this.#element.appendChild(codeBlock(info.trim().split(/\s/)[0]));
    this.#block = { fence, indent: before.length, code: block.querySelector("code") };
  }

  #beginCodeLine(line) {
    const { fence, indent } = this.#block;
    const [, before, closing] = CLOSING.exec(line) ?? [];
    const closes = closing?.startsWith(fence) && before.length <= indent + MOST_EXTRA_INDENT;
    // The fence's indentation belongs to the list around the block, and not to the code.
    const hidden = closes ? line.length : Math.min(indent, line.search(/[^ \t]|$/));
    if (closes) this.#block = null;
    this.#held.drop(hidden);
    this.#show(line.length - hidden);
  }

  #show(length) {
    for (const piece of this.#held.take(length)) {
      appendPiece(this.#block?.code ?? this.#element, piece);
    }
  }
}

function codeBlock(language) {
  const block = template.cloneNode(true);
  block.querySelector(".language").textContent = language;
  const button = block.querySelector("button");
  button.addEventListener("click", async () => {
    // With its last line break, a command would run as soon as it is pasted into a shell.
    const code = block.querySelector("code").textContent.replace(/\r?\n$/, "");
    button.textContent = (await copy(code)) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
  });
  return block;
}
