// The chat on screen, and what can be done to it. The address's fragment says which chat that is.
import { json, sessionPath } from "./api.js";
import { showAttachments } from "./attachments.js";
import { contentOf } from "./content.js";
import { $, report } from "./dom.js";
import { attachments, drafts, forget, models, returnToDraft, unsavedSystems } from "./local.js";
import { CUT_OFF, addMessage, speedometer, updateMessage } from "./messages.js";
import * as settings from "./settings.js";
import { currentId, distinctTitle, showChats } from "./sidebar.js";
import * as turns from "./turns.js";

const view = $("messages");
const figures = new Map(); // by chat id: of the last reply, while the page stays open
let session = null; // as last read; null for a chat that has not begun
let growingReply = null;
let isBusy = false;

// Ignores a second click while the first is at work.
const exclusive =
  (action) =>
  async (...given) => {
    if (isBusy) return;
    isBusy = true;
    try {
      return await action(...given);
    } finally {
      isBusy = false;
    }
  };

export async function open(id) {
  if (id !== currentId())
    history.pushState(null, "", id ? `#${encodeURIComponent(id)}` : location.pathname);
  if (id !== session?.id) session = null;
  draw();
  $("text").focus();
  await refresh();
  view.scrollTop = view.scrollHeight;
}

async function refresh() {
  const id = currentId();
  try {
    const found = id ? await turns.settle(id) : null;
    if (id !== currentId()) return;
    session = found;
  } catch (error) {
    if (error.status !== 404) throw error;
    returnToDraft("", draftOf(id));
    returnToDraft("", turns.unsavedTurn(id)?.question);
    forget(id);
    await open("");
    throw new Error("That chat has been deleted, or never was.");
  } finally {
    draw();
  }
  await showChats();
}

const draftOf = (id) => contentOf(drafts.get(id) ?? "", attachments.get(id));

export function showDraft() {
  const box = $("text");
  const draft = drafts.get(currentId()) ?? "";
  if (box.value !== draft) box.value = draft;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

function draw() {
  const id = currentId();
  const isRunning = turns.isRunning(id);
  const turn = turns.unsavedTurn(id);
  const messages = (session?.messages ?? []).slice(0, isRunning ? turn.index : undefined);
  keepingScroll(() => {
    view.replaceChildren();
    messages.forEach((message, index) => {
      const actions = { user: { Edit: edit }, assistant: { Regenerate: regenerate } }[message.role];
      const bound = Object.entries(actions ?? {}).map(([label, act]) => [label, () => act(index)]);
      addMessage(view, message, noteOn(message, index), Object.fromEntries(bound));
    });
    if (turn) {
      const [question, reply] = turns.asMessages(turn);
      addMessage(view, question);
      growingReply = addMessage(view, reply, isRunning ? "Reading…" : "Unfinished");
    }
  });
  view.setAttribute("aria-busy", isRunning);
  if (document.activeElement === $(isRunning ? "send" : "stop")) $("text").focus(); // before it hides
  $("send").hidden = isRunning;
  $("stop").hidden = !isRunning;
  for (const button of $("chat-actions").children) button.disabled = isRunning || !session;
  $("open-settings").disabled = isRunning;
  document.title = session?.title || "Warmline";
  settings.showModel(session);
  showDraft();
  showAttachments();
}

function noteOn(message, index) {
  if (message.interrupted) return "Stopped";
  const last = figures.get(session.id);
  if (last?.index === index) return last.text;
  return session.cut_off.includes(index) ? CUT_OFF : "";
}

// The view follows a growing reply, unless the reader has scrolled up.
function keepingScroll(change) {
  const { scrollTop } = view;
  const follows = view.scrollHeight - scrollTop - view.clientHeight < 40;
  change();
  view.scrollTop = follows ? view.scrollHeight : scrollTop;
}

export async function send() {
  const images = attachments.get(currentId());
  if (!($("text").value.trim() || images.length) || turns.isRunning(currentId())) return;
  const question = $("text").value;
  const ready = await readyToSend();
  if (!ready) return;
  // What was typed while the server was being asked stays in the box.
  drafts.set(ready.id, (drafts.get(ready.id) ?? "").replace(question, ""));
  attachments.set(ready.id, attachments.get(ready.id).filter((url) => !images.includes(url)));
  await ask(ready, contentOf(question, images));
}

const readyToSend = exclusive(async () => {
  const id = currentId();
  if (id) return turns.settle(id, true).catch((error) => refresh().then(() => Promise.reject(error)));
  const created = await json("POST", "v1/sessions", { system: settings.systemForNewChats() });
  drafts.set(created.id, drafts.get(""));
  drafts.set("", null);
  attachments.set(created.id, attachments.get(""));
  attachments.set("", null);
  models.set(created.id, models.get(""));
  if (!currentId()) history.replaceState(null, "", `#${encodeURIComponent(created.id)}`);
  return created;
});

async function ask(asked, question) {
  const { id } = asked;
  const describe = speedometer();
  let frame;
  const onChange = (turn, chunk) => {
    if (chunk) figures.set(id, { index: turn.index + 1, text: describe(chunk) });
    if (id !== currentId()) return;
    if (!chunk) {
      session = asked;
      draw();
      view.scrollTop = view.scrollHeight;
      return showChats().catch(report);
    }
    frame ??= requestAnimationFrame(() => {
      frame = undefined;
      const reply = turns.asMessages(turn)[1];
      if (id === currentId() && turns.isRunning(id))
        keepingScroll(() => updateMessage(growingReply, reply, figures.get(id).text));
    });
  };
  try {
    await turns.run(asked, question, settings.requestFields(), onChange);
  } catch (error) {
    if (error.isRefusal) returnToDraft(id, question);
    if (error.isRefusal && !asked.title) await discard(id).catch(() => {});
    await refresh().catch(() => {}); // the first error says more
    throw error;
  }
  await (id === currentId() ? refresh() : showChats());
}

// Deletes a chat. Its draft moves to the new chat's box.
async function discard(id) {
  await json("DELETE", sessionPath(id));
  returnToDraft("", draftOf(id));
  forget(id);
  if (id === currentId()) await open("");
}

// Changes the session only if it is still what the screen shows.
async function change(method, route, body) {
  const { id, revision } = session;
  try {
    return await json(method, sessionPath(id) + route, { ...body, revision });
  } catch (error) {
    if (error.status !== 409) throw error;
    await refresh();
    throw new Error("This chat was changed elsewhere, so nothing was done. This is how it is now.");
  }
}

const lastQuestion = (messages) => messages.findLast(({ role }) => role === "user")?.content;

export const undo = exclusive(async () => {
  const { id } = session;
  if (turns.unsavedTurn(id)) session = await turns.settle(id, true);
  const question = lastQuestion(session.messages);
  const shorter = await change("POST", "/rewind", {});
  figures.delete(id);
  returnToDraft(id, question);
  await (shorter.title ? open(id) : discard(id));
});

// Opens a copy of the chat, without the turn that holds message `index` or those after it.
const forkBefore = exclusive(async (index) => {
  const { id, messages, title } = session;
  const start = messages.findLastIndex(({ role }, at) => role === "user" && at <= index);
  const dropped = index < messages.length ? messages.slice(start) : [];
  const copy = await change("POST", "/fork", {
    turns: dropped.filter(({ role }) => role === "user").length,
    title: await distinctTitle(title),
  });
  models.set(copy.id, models.get(id));
  returnToDraft(copy.id, dropped[0]?.content);
  await open(copy.id);
  return copy;
});

export const fork = () => forkBefore(Infinity);
const edit = forkBefore;

async function regenerate(index) {
  if (await forkBefore(index)) await send();
}

export const rename = exclusive(async () => {
  const title = prompt("Name this chat", session.title);
  if (title?.trim()) await change("PATCH", "", { title });
  await refresh();
});

export const remove = exclusive(async () => {
  if (confirm("Delete this chat?")) await discard(session.id);
});

export async function editSettings() {
  const system = await settings.editSettings(session);
  if (!session) return;
  if (system !== settings.systemOf(session)) await change("PATCH", "", { system });
  unsavedSystems.set(session.id, null);
  await refresh();
}
