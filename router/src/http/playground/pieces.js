// A piece is {text, tokens}: some of an answer's text, and the tokens that it came from.
// Marks such as fences need not fall between tokens, so a piece can be cut, and both halves keep
// its tokens.

/**
 * The pieces of one chunk. They hold its text, and not its tokens' names: a token may be part of a
 * character or of a stop string. Tokens that the text cannot be divided among share a piece.
 */
export function piecesOf(text, tokens) {
  const isDivisible = tokens.map(({ name }) => name).join("") === text;
  if (!isDivisible) return [{ text, tokens }];
  return tokens.map((token) => ({ text: token.name, tokens: [token] }));
}

/** Pieces that are held back until it is known where they belong. */
export class PieceQueue {
  text = "";
  #pieces = [];

  push(piece) {
    this.#pieces.push(piece);
    this.text += piece.text;
  }

  /** Removes and returns the first `length` characters, with any textless pieces next to them. */
  take(length = this.text.length) {
    this.text = this.text.slice(length);
    const taken = [];
    let left = length;
    while (this.#pieces.length > 0 && this.#pieces[0].text.length <= left) {
      left -= this.#pieces[0].text.length;
      taken.push(this.#pieces.shift());
    }
    if (left > 0) {
      const { text, tokens } = this.#pieces[0];
      taken.push({ text: text.slice(0, left), tokens });
      this.#pieces[0] = { text: text.slice(left), tokens };
    }
    return taken;
  }

  /** Discards `length` characters. Textless pieces stay, since they may mark the end of a turn. */
  drop(length) {
    this.#pieces.unshift(...this.take(length).filter(({ text }) => !text));
  }
}
