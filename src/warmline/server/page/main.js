// Connects the page's controls to what they do, and starts it.
import { useKey } from "./api.js";
import { attach } from "./attachments.js";
import * as chat from "./chat.js";
import { $, reporting } from "./dom.js";
import { drafts, models } from "./local.js";
import { loadModels } from "./settings.js";
import { currentId, setDrawer } from "./sidebar.js";
import { stop } from "./turns.js";

const DOUBLE_CLICK = 2; // a click's `detail` counts those in quick succession

const start = reporting(async () => {
  chat.showDraft();
  await loadModels();
  $("key-form").hidden = true;
  await chat.open(currentId());
});

const newChat = reporting(() => {
  setDrawer(false);
  return chat.open("");
});

const actions = {
  rewind: chat.undo,
  fork: chat.fork,
  rename: chat.rename,
  delete: chat.remove,
  "open-settings": chat.editSettings,
};
for (const [id, action] of Object.entries(actions))
  $(id).onclick = reporting(({ detail }) => detail < DOUBLE_CLICK && action());

$("new").onclick = newChat;
$("retry").onclick = start;
// Stop takes the place of Send, so the second click on Send would land on it.
$("stop").onclick = ({ detail }) => detail < DOUBLE_CLICK && stop(currentId());
$("model").onchange = () => models.set(currentId(), $("model").value);
$("composer").onsubmit = reporting(chat.send);
$("key-form").onsubmit = reporting(() => {
  useKey($("key").value);
  return start();
});

$("attach").onclick = () => $("files").click();
$("files").onchange = reporting(({ target }) => attach(target.files).finally(() => (target.value = "")));
$("text").onpaste = (event) => {
  // Cells copied from a spreadsheet come with a picture of them, but are meant as text.
  const { files, types } = event.clipboardData;
  if (files.length && !(types.includes("text/plain") && types.includes("text/html")))
    reporting(() => attach(files))(event);
};
ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
ondrop = (event) => {
  if (event.dataTransfer.files.length) reporting(() => attach(event.dataTransfer.files))(event);
};

$("text").oninput = reporting(() => {
  drafts.set(currentId(), $("text").value);
  chat.showDraft();
});
$("text").onkeydown = (event) => {
  const hasKeyboard = !matchMedia("(pointer: coarse)").matches; // a phone has no Shift-Enter
  if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing)
    reporting(chat.send)(event);
};

onkeydown = (event) => {
  if ($("settings").open || event.isComposing) return;
  if (event.key === "Escape") {
    if (!document.body.classList.contains("drawer-open")) stop(currentId());
    setDrawer(false);
  } else if (event.altKey && event.key === "n") {
    newChat(event);
  } else if ((event.ctrlKey || event.metaKey) && event.key === "k") {
    event.preventDefault();
    setDrawer(true);
    $("search").focus();
  }
};
onhashchange = reporting(() => chat.open(currentId()));
onstorage = chat.showDraft; // another tab has typed in the same chat

start();
