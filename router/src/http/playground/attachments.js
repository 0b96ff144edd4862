// The images of the next message: pasted, dropped or picked, and shown above the draft.

import { readImage } from "./image.js";

const tray = document.getElementById("attachments");
const button = document.getElementById("attach");
const picker = document.getElementById("picker");
const template = document.getElementById("attachment").content.firstElementChild;

export class Attachments {
  images = [];
  /** Resolves once every file given so far is attached or refused. */
  ready = Promise.resolve();
  #maxImages = 0;
  #maxBytes = Infinity;
  // Every request repeats the chat's earlier images, so they count towards the limit.
  #sent = 0;
  #isChat = true;
  #onChange;

  /** `onChange` gets the reasons why files were refused, which are none if all went well. */
  constructor(onChange) {
    this.#onChange = onChange;
    button.addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add([...picker.files]);
      picker.value = ""; // Otherwise the same file could not be picked again.
    });
    addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs copy a picture of the selection along with its text.
      const isRichText = types.includes("text/plain") && types.includes("text/html");
      if (files.length === 0 || isRichText) return;
      event.preventDefault();
      this.#add([...files]);
    });
    // Even a refused file is caught, or the browser would open it in place of the conversation.
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover" && !button.hidden);
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  /** Takes the limits from the server's `/info`. */
  adapt(info) {
    this.#maxImages = info.max_images ?? 0;
    this.#maxBytes = info.max_image_bytes ?? Infinity;
  }

  /** Outside a chat the images are hidden, but kept. */
  showFor(isChat) {
    this.#isChat = isChat;
    tray.hidden = !isChat;
    button.hidden = !isChat || this.#maxImages === 0;
  }

  /** Hands the images over to a message. */
  take() {
    const { images } = this;
    this.#sent += images.length;
    this.#set([]);
    return images;
  }

  /** Undoes `take`, for a message that got no answer. */
  restore(images) {
    this.#sent -= images.length;
    this.#set([...images, ...this.images]);
  }

  forgetSent() {
    this.#sent = 0;
  }

  /** Files are read one at a time, so that they keep their order. */
  #add(files) {
    this.ready = this.ready.then(async () => {
      const refusals = new Set();
      for (const file of files) {
        try {
          this.#checkRoom();
          const image = await readImage(file, this.#maxBytes);
          this.#set([...this.images, image]);
        } catch (error) {
          refusals.add(error.message);
        }
      }
      this.#onChange([...refusals]);
    });
  }

  #checkRoom() {
    const most = this.#maxImages;
    if (most === 0) throw new Error("This model takes no images");
    if (!this.#isChat) throw new Error("Completion takes no images; switch to Chat");
    if (this.#sent + this.images.length < most) return;
    const limit = `The server takes ${most} image${most === 1 ? "" : "s"} in a conversation`;
    throw new Error(`${limit}; ${this.#sent > 0 ? "clear it" : "remove one"} to add another`);
  }

  #set(images) {
    this.images = images;
    tray.replaceChildren(...images.map((image) => this.#item(image)));
  }

  #item(image) {
    const item = template.cloneNode(true);
    const remove = item.querySelector("button");
    remove.ariaLabel = `Remove ${image.name}`;
    remove.addEventListener("click", () => {
      this.#set(this.images.filter((other) => other !== image));
      button.focus(); // The focus would be lost with the button that had it.
      this.#onChange([]);
    });
    item.prepend(image.thumbnail);
    return item;
  }
}
