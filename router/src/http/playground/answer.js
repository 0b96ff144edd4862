// One answer on the page: its text as it streams in, and how fast it came.

import { piecesOf } from "./pieces.js";
import { Prose } from "./prose.js";
import { ThoughtSplitter } from "./thought.js";
import { appendPiece, makeInspectable } from "./tokens.js";

const template = document.getElementById("answer").content.firstElementChild;

const ENDINGS = { stop: "finished", length: "reached the token limit" };

export class Answer {
  element = template.cloneNode(true);
  // These two are as the server sent them, with any marks and fences, to be sent back in a chat.
  thought = "";
  text = "";
  #fold = this.element.querySelector(".thought");
  #body = this.element.querySelector(".text");
  #thoughtProse = new Prose(this.#fold.lastElementChild);
  #prose = new Prose(this.#body);
  #splitter = new ThoughtSplitter(
    (piece) => this.#addThought(piece),
    (piece) => this.#addText(piece),
  );
  #isVerbatim;
  #isThinking = false;
  #ending = null;
  #tokens = 0;
  #sent = performance.now();
  // The first and the latest arrival, each as {time, tokens so far}.
  #first = null;
  #latest = null;

  /**
   * A completion has a `prompt`, which is shown before the text that continues it. That text is
   * shown verbatim, because the prompt may have left a fence or a thought open.
   */
  constructor(prompt) {
    this.#isVerbatim = prompt !== "";
    this.element.querySelector(".prompt").textContent = prompt;
    makeInspectable(this.#fold.lastElementChild);
    makeInspectable(this.#body);
  }

  get hasBegun() {
    return this.#first !== null;
  }

  /** Takes a part from `generate`. */
  add({ time, thought, text, tokens, ending, usage }) {
    if (usage) {
      this.#tokens = usage.completion_tokens;
    } else {
      this.thought += thought;
      this.text += text;
      const isThought = !text && (thought || (this.thought && this.#isThinking));
      for (const piece of piecesOf(thought, isThought ? tokens : [])) this.#addThought(piece);
      for (const piece of piecesOf(text, isThought ? [] : tokens)) {
        if (this.#isVerbatim) appendPiece(this.#body, piece);
        else this.#splitter.add(piece);
      }
      this.#ending = ENDINGS[ending] ?? ending;
      // Without probabilities this is an estimate, until the usage corrects it.
      this.#tokens += tokens.length || 1;
    }
    this.#latest = { time: time ?? this.#latest.time, tokens: this.#tokens };
    if (!this.#first || this.#first.time === this.#latest.time) this.#first = this.#latest;
    this.#showFigures();
  }

  /** `interruption` says why, if it is not the server that ended the answer. */
  end(interruption) {
    for (const stage of [this.#splitter, this.#thoughtProse, this.#prose]) stage.end();
    this.#setThinking(false);
    this.#ending ??= interruption;
    this.#showFigures();
    this.element.removeAttribute("aria-busy");
  }

  #addThought(piece) {
    // A model with thinking switched off may still write a blank thought, which gets no fold.
    if (piece.text.trim()) {
      this.#fold.hidden = false;
      this.#setThinking(true);
    }
    this.#thoughtProse.add(piece);
  }

  #addText(piece) {
    if (piece.text) this.#setThinking(false);
    this.#prose.add(piece);
  }

  #setThinking(isThinking) {
    if (isThinking === this.#isThinking) return;
    this.#isThinking = isThinking;
    this.#fold.classList.toggle("thinking", isThinking);
    this.#fold.firstElementChild.textContent = isThinking ? "Thinking…" : "Thought";
  }

  #showFigures() {
    const [first, latest] = [this.#first, this.#latest];
    const seconds = (latest.time - first.time) / 1000;
    const figures = [
      `${Math.round(first.time - this.#sent)} ms to first token`,
      seconds > 0 && `${((latest.tokens - first.tokens) / seconds).toFixed(1)} tokens/s`,
      `${this.#tokens} token${this.#tokens === 1 ? "" : "s"}`,
      this.#ending,
    ];
    this.element.querySelector(".figures").textContent = figures.filter(Boolean).join(" · ");
  }
}
