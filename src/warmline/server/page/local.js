// What the server doesn't have, kept in the browser for each chat so that it outlives a reload.
// The id of the chat that has not begun is "".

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

// Puts text back in a chat's box, before anything that has been typed there since.
export function returnToDraft(id, text) {
  drafts.set(id, [text, drafts.get(id)].filter(Boolean).join("\n\n"));
}

export function forget(id) {
  for (const each of [drafts, unsavedTurns, unsavedSystems, models]) each.set(id, null);
}
