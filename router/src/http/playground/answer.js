// One answer on the page: its text as it streams in, and how fast it came.

import { makeInspectable, tokenNodes } from "./tokens.js";

const template = document.getElementById("answer").content.firstElementChild;

const ENDINGS = { stop: "finished", length: "reached the token limit" };

export class Answer {
  element = template.cloneNode(true);
  thought = "";
  text = "";
  #thoughtBody = this.element.querySelector(".thought p");
  #body = this.element.querySelector(".text");
  #ending = null;
  #tokens = 0;
  #sent = performance.now();
  // The first and the latest arrival, each as {time, tokens so far}.
  #first = null;
  #latest = null;

  /** `prompt` is shown before the text that continues it. */
  constructor(prompt) {
    this.element.querySelector(".prompt").textContent = prompt;
    makeInspectable(this.#thoughtBody);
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
      if (thought) {
        this.#thoughtBody.parentElement.hidden = false;
        this.#thoughtBody.append(...tokenNodes(thought, text ? [] : tokens));
      }
      if (text || !thought) this.#body.append(...tokenNodes(text, tokens));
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
    this.#ending ??= interruption;
    this.#showFigures();
    this.element.removeAttribute("aria-busy");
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
