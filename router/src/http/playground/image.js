// Reads an image file, for a request and for the page.

// A file's declared type comes from its name, which may be wrong, so its first bytes decide.
const SIGNATURES = [
  ["image/png", /^\x89PNG/],
  ["image/jpeg", /^\xff\xd8\xff/],
  ["image/webp", /^RIFF.{4}WEBP/s],
];
const SIGNATURE_BYTES = 12;
// This is twice the largest size in the style sheet, for dense screens.
const THUMBNAIL_PIXELS = 384;

/** Returns {name, url, thumbnail}, where `url` is a data: URL of the file's unchanged bytes. */
export async function readImage(file, maxBytes) {
  const { name } = file;
  const unreadable = () => {
    throw new Error(`${name} cannot be read as an image`);
  };
  const head = await file.slice(0, SIGNATURE_BYTES).arrayBuffer().catch(unreadable);
  const signature = String.fromCharCode(...new Uint8Array(head));
  const [type] = SIGNATURES.find(([, pattern]) => pattern.test(signature)) ?? [];
  if (!type) throw new Error(`${name} is not a PNG, JPEG or WebP image`);
  if (file.size > maxBytes) {
    const [size, most] = [file.size, maxBytes].map((bytes) => bytes.toLocaleString("en"));
    throw new Error(`${name} has ${size} bytes, and the server takes images of up to ${most}`);
  }
  const blob = new Blob([file], { type });
  const [url, thumbnail] = await Promise.all([dataUrl(blob), draw(blob, name)]).catch(unreadable);
  return { name, url, thumbnail };
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(blob);
  });
}

/** Unlike an <img>, a canvas needs neither data: nor blob: in the Content-Security-Policy. */
async function draw(blob, name) {
  const bitmap = await createImageBitmap(blob);
  const scale = Math.min(1, THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  canvas.role = "img";
  canvas.ariaLabel = canvas.title = name;
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas;
}
