// Draws one message.
import { imagesOf, textOf } from "./content.js";
import { add, addButton, addCopyButton, addImage } from "./dom.js";
import { showMarkdown } from "./markdown.js";

export const CUT_OFF = "cut off at the length limit";

// `actions` maps each button's label to what it does.
export function addMessage(parent, message, note = "", actions = null) {
  const article = add(parent, "article", message.role);
  if (message.role === "assistant") {
    const thought = add(article, "details", "reasoning");
    add(thought, "summary", "", "Reasoning");
    add(thought, "div");
  }
  for (const url of imagesOf(message.content)) addImage(article, url);
  add(article, "div", "content");
  const footer = add(article, "footer");
  if (actions) {
    addCopyButton(footer, textOf(message.content));
    for (const [label, action] of Object.entries(actions)) addButton(footer, label, action);
  }
  add(footer, "span", "figures");
  updateMessage(article, message, note);
  return article;
}

export function updateMessage(article, { role, content, reasoning_content, tool_calls }, note) {
  const body = article.querySelector(".content");
  if (role === "assistant") {
    const thought = article.querySelector(".reasoning");
    thought.hidden = !reasoning_content;
    thought.firstChild.textContent = content || tool_calls ? "Reasoning" : "Thinking…";
    thought.lastChild.textContent = reasoning_content?.trim();
    showMarkdown(body, textOf(content));
    for (const call of tool_calls ?? []) add(body, "pre", "", JSON.stringify(call.function ?? call));
  } else {
    body.textContent = textOf(content);
  }
  article.querySelector(".figures").textContent = note;
}

// Returns a function that describes a reply from each of its chunks in turn.
export function speedometer() {
  let first;
  return ({ usage, dropped_messages, choices }) => {
    first ??= { time: performance.now(), tokens: usage.completion_tokens };
    const parts = [`${usage.completion_tokens} tokens`];
    const later = usage.completion_tokens - first.tokens;
    const seconds = (performance.now() - first.time) / 1000;
    if (later > 0 && seconds > 0) parts.push(`${(later / seconds).toFixed(1)} tokens/s`);
    const cached = usage.prompt_tokens_details.cached_tokens;
    parts.push(`${cached} of ${usage.prompt_tokens} prompt tokens cached`);
    if (dropped_messages) parts.push(`the oldest ${dropped_messages} messages no longer fit`);
    if (choices[0].finish_reason === "length") parts.push(CUT_OFF);
    return parts.join(" · ");
  };
}
