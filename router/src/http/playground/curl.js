// "Copy as curl": a request as a command for a POSIX shell.

import { copy } from "./clipboard.js";

const dialog = document.getElementById("curl");

// Linux refuses to start a program with an argument of 128 KiB, and `sh -c` makes the whole
// command one argument.
const MOST_ARGUMENT_BYTES = 64 * 1024;

/** Shows the command too, so that it can be copied by hand where the browser refuses. */
export async function copyAsCurl(request) {
  const text = command(request);
  // Copying is allowed only soon after the click, and a large image takes seconds to lay out.
  const title = (await copy(text)) ? "Copied to the clipboard" : "Press Ctrl+C or ⌘C to copy";
  dialog.querySelector("h2").textContent = title;
  const field = dialog.querySelector("textarea");
  field.value = text;
  dialog.querySelector(".note").hidden = !request.key;
  dialog.showModal();
  field.select();
  field.scrollTop = 0;
}

function command({ url, key, body }) {
  return [
    `curl -N ${quote(url.href)}`,
    "-H 'Content-Type: application/json'",
    // Commands get shared, so the key itself stays out.
    ...(key ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    data(body),
  ].join(" \\\n  ");
}

/** A long body goes to standard input, from a here-document in which the shell expands nothing. */
function data(body) {
  const argument = quote(body);
  if (new Blob([argument]).size <= MOST_ARGUMENT_BYTES) return `-d ${argument}`;
  // A terminal may cut a long line short, and `-d @-` takes these line breaks out again.
  return ["-d @- <<'JSON'", ...body.match(/.{1,250}/gsu), "JSON"].join("\n");
}

function quote(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
