// What the server doesn't have, kept in the browser for each chat so that it outlives a reload.
// The id of the chat that has not begun is "".
import { imagesOf, textOf } from "./content.js";

function store(kind) {
  const key = (id) => `warmline ${kind} ${id}`;
  return {
    get: (id) => JSON.parse(localStorage.getItem(key(id))),
    set(id, value) {
      if (value) localStorage.setItem(key(id), JSON.stringify(value));
      else localStorage.removeItem(key(id));
    },
  };
}

export const drafts = store("draft");
export const unsavedTurns = store("turn");
export const unsavedSystems = store("system");
export const models = store("model");
export const settings = store("settings");

// Images would soon fill the browser's store, so a draft's last only while the page is open.
const images = new Map();
export const attachments = {
  get: (id) => images.get(id) ?? [],
  set: (id, urls) => images.set(id, urls),
};

// Puts a message back in a chat's box, before anything that has been typed there since.
export function returnToDraft(id, content) {
  attachments.set(id, [...imagesOf(content), ...attachments.get(id)]);
  drafts.set(id, [textOf(content), drafts.get(id)].filter(Boolean).join("\n\n"));
}

export function forget(id) {
  for (const each of [drafts, unsavedTurns, unsavedSystems, models, attachments]) each.set(id, null);
}
