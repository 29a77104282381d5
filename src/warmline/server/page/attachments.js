// The images that will go with a chat's next message: pasted, dropped or picked.
import { $, add, addButton, addImage } from "./dom.js";
import { attachments } from "./local.js";
import { currentId } from "./sidebar.js";

const MAX_BYTES = 2 ** 20; // a larger file is redrawn, so that several fit in one request
const MAX_SIDE = 2048;
const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export async function attach(files) {
  const id = currentId();
  for (const file of [...files]) {
    const url = await dataUrl(file);
    attachments.set(id, [...attachments.get(id), url]);
    showAttachments();
  }
}

export function showAttachments() {
  const id = currentId();
  $("attachments").replaceChildren();
  attachments.get(id).forEach((url, index) => {
    const item = add($("attachments"), "li");
    addImage(item, url);
    addButton(item, "Remove", () => {
      attachments.set(id, attachments.get(id).toSpliced(index, 1));
      showAttachments();
    });
  });
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  if (file.size <= MAX_BYTES && SENT_AS_IS.includes(file.type))
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
