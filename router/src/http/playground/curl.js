// "Copy as curl": a request as a command for a POSIX shell.

const dialog = document.getElementById("curl");

/** Shows the command too, so that it can be copied by hand where the browser refuses. */
export async function copyAsCurl(request) {
  const field = dialog.querySelector("textarea");
  field.value = command(request);
  dialog.querySelector(".note").hidden = !request.key;
  dialog.showModal();
  field.select();
  const title = (await copy(field)) ? "Copied to the clipboard" : "Press Ctrl+C or ⌘C to copy";
  dialog.querySelector("h2").textContent = title;
}

function command({ url, key, body }) {
  return [
    `curl -N ${quote(url.href)}`,
    "-H 'Content-Type: application/json'",
    // Commands get shared, so the key itself stays out.
    ...(key ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    `-d ${quote(body)}`,
  ].join(" \\\n  ");
}

function quote(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

async function copy(selectedField) {
  try {
    await navigator.clipboard.writeText(selectedField.value);
    return true;
  } catch {
    // Over plain HTTP, only localhost has `navigator.clipboard`.
    return document.execCommand("copy");
  }
}
