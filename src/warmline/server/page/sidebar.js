// The list of chats, which is a drawer on a narrow screen.
import { json } from "./api.js";
import { textOf } from "./content.js";
import { $, add, reporting } from "./dom.js";
import { unsavedTurn } from "./turns.js";

const NUMBER = / \(\d+\)$/; // that tells a fork from its original

let requests = 0;

// Unlike decodeURIComponent, this takes a stray % as it is.
export const currentId = () =>
  new URLSearchParams(`id=${location.hash.slice(1).replace(/[+&]/g, encodeURIComponent)}`).get("id");

export async function showChats() {
  const request = ++requests;
  const { data } = await json("GET", `v1/sessions?${new URLSearchParams({ q: $("search").value })}`);
  if (request !== requests) return; // a later search has been sent
  const focused = document.activeElement.hash;
  $("sessions").replaceChildren();
  for (const { id, title } of data) {
    const name = title || titleOf(unsavedTurn(id));
    if (!name) continue;
    const link = add(add($("sessions"), "li"), "a");
    // Apart, so that a long name is cut short before its number.
    add(link, "span", "name", name.replace(NUMBER, ""));
    add(link, "span", "number", name.match(NUMBER)?.[0] ?? "");
    link.href = `#${encodeURIComponent(id)}`;
    link.setAttribute("aria-current", id === currentId());
    link.onclick = () => setDrawer(false);
    if (link.hash === focused) link.focus();
  }
}

const titleOf = (turn) => turn && (textOf(turn.question).trim() || "An image");

// "Title (2)", or the first such number that no chat has.
export async function distinctTitle(title) {
  const taken = new Set((await json("GET", "v1/sessions")).data.map((chat) => chat.title));
  const stem = title.replace(NUMBER, "").slice(0, 200);
  for (let number = 2; ; number++) if (!taken.has(`${stem} (${number})`)) return `${stem} (${number})`;
}

export function setDrawer(isOpen) {
  if (!isOpen && $("drawer").contains(document.activeElement)) $("text").focus();
  document.body.classList.toggle("drawer-open", isOpen);
  $("open-drawer").setAttribute("aria-expanded", isOpen);
}

$("search").oninput = reporting(showChats);
$("backdrop").onclick = () => setDrawer(false);
$("open-drawer").onclick = () => {
  setDrawer(true);
  $("new").focus();
};
