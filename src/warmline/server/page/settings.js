// The choice of model, the system prompt and the sampling settings.
import { json } from "./api.js";
import { $ } from "./dom.js";
import { models, settings, unsavedSystems } from "./local.js";

const form = $("settings").querySelector("form");
const NUMBERS = ["temperature", "top_p", "max_tokens"];

const saved = () => settings.get("") ?? {};

export const systemOf = (session) =>
  session?.messages[0]?.role === "system" ? session.messages[0].content : "";

export const systemForNewChats = () => saved().system || undefined;

// For the body of a chat completion.
export function requestFields() {
  const chosen = saved();
  const fields = { model: $("model").value, sampling_defaults: "chat" };
  for (const name of NUMBERS) if (chosen[name]) fields[name] = Number(chosen[name]);
  if (chosen.thinking) fields.enable_thinking = chosen.thinking === "on";
  return fields;
}

export async function loadModels() {
  const { data } = await json("GET", "v1/models");
  const label = ({ id, parent }) => (parent ? `${parent} + ${id}` : id);
  $("model").replaceChildren(...data.map((model) => new Option(label(model), model.id)));
}

export function showModel(session) {
  const names = [...$("model").options].map(({ value }) => value);
  const wanted = [models.get(session?.id ?? ""), session?.adapter, session?.model];
  $("model").value = wanted.find((name) => names.includes(name)) ?? names[0];
}

// Resolves to the system prompt when the dialog closes, by Escape too. A prompt that could not be
// saved is offered again.
export async function editSettings(session) {
  const system = session ? (unsavedSystems.get(session.id) ?? systemOf(session)) : saved().system;
  for (const field of form.elements) if (field.name) field.value = saved()[field.name] ?? "";
  form.system.value = system ?? "";
  form.oninput = ({ target }) => {
    if (session && target.name === "system") unsavedSystems.set(session.id, target.value);
    else if (target.validity.valid) settings.set("", { ...saved(), [target.name]: target.value });
  };
  $("settings").showModal();
  await new Promise((resolve) => ($("settings").onclose = resolve));
  return form.system.value;
}
