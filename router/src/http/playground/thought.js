// Separates a thought that opens the content as <think>…</think>, as it does in the tgi dialect.

import { PieceQueue } from "./pieces.js";

const [OPEN, CLOSE] = ["<think>", "</think>"];

export class ThoughtSplitter {
  #onThought;
  #onAnswer;
  #held = new PieceQueue();
  // One of "start", "thought" and "answer", in that order.
  #state = "start";
  // The blank lines after a mark only set it apart, so they are hidden with it.
  #isAfterMark = false;

  /** Each function is called with the pieces that belong to it, without the marks. */
  constructor(onThought, onAnswer) {
    this.#onThought = onThought;
    this.#onAnswer = onAnswer;
  }

  add(piece) {
    const held = this.#held;
    held.push(piece);
    if (this.#state === "start") {
      const opening = held.text.trimStart();
      const blanks = held.text.length - opening.length;
      if (opening.startsWith(OPEN)) this.#passMark(blanks + OPEN.length, "thought");
      else if (OPEN.startsWith(opening)) return;
      else this.#state = "answer";
    }
    if (this.#state === "thought") {
      this.#dropBlankLines();
      const end = held.text.indexOf(CLOSE);
      held.take(end < 0 ? lengthBeforePartialMark(held.text) : end).forEach(this.#onThought);
      if (end < 0) return;
      this.#passMark(CLOSE.length, "answer");
    }
    this.#dropBlankLines();
    held.take().forEach(this.#onAnswer);
  }

  /** What was held back as the possible start of a mark turns out to be text. */
  end() {
    this.#held.take().forEach(this.#state === "thought" ? this.#onThought : this.#onAnswer);
  }

  #passMark(length, state) {
    this.#held.drop(length);
    this.#state = state;
    this.#isAfterMark = true;
  }

  #dropBlankLines() {
    if (!this.#isAfterMark) return;
    this.#held.drop(this.#held.text.search(/[^\r\n]|$/));
    this.#isAfterMark = !this.#held.text;
  }
}

function lengthBeforePartialMark(text) {
  const start = text.lastIndexOf("<");
  return start >= 0 && CLOSE.startsWith(text.slice(start)) ? start : text.length;
}
