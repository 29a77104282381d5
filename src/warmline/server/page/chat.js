// Text reaches the page only through textContent and text nodes, so it is never read as markup.
const $ = (id) => document.getElementById(id);
const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

let session = null;
let reply = null; // an AbortController, while a reply streams

async function call(method, path, body, signal) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  $("key-form").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const json = async (...request) => (await call(...request)).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function add(parent, tag, className, text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

function showMessage({ role, content, reasoning_content }) {
  const article = add($("messages"), "article", role);
  const reasoning = add(article, "div", "reasoning", reasoning_content);
  return { article, reasoning, content: add(article, "div", "content", content) };
}

function showControls() {
  $("send").hidden = Boolean(reply);
  $("stop").hidden = !reply;
  for (const id of ["rewind", "fork", "delete"]) $(id).disabled = Boolean(reply) || !session;
}

async function showSessions() {
  const { data } = await json("GET", "v1/sessions");
  $("sessions").replaceChildren();
  for (const { id, title } of data) {
    const button = add(add($("sessions"), "li", ""), "button", "", title || id);
    button.setAttribute("aria-current", id === session);
    button.onclick = reporting(async () => show(await json("GET", sessionPath(id))));
  }
}

function choose(id) {
  session = id;
  history.replaceState(null, "", id ? `#${encodeURIComponent(id)}` : location.pathname);
}

async function show(stored) {
  reply?.abort();
  choose(stored?.id ?? null);
  const models = [...$("model").options].map(({ value }) => value);
  if (stored) $("model").selectedIndex = Math.max(0, models.indexOf(stored.adapter));
  $("messages").replaceChildren();
  stored?.messages.forEach(showMessage);
  $("messages").scrollTop = $("messages").scrollHeight;
  showControls();
  await showSessions();
}

function figures({ usage, dropped_messages }, first, finish) {
  const parts = [`${usage.completion_tokens} tokens`];
  const later = usage.completion_tokens - first.tokens;
  const seconds = (performance.now() - first.time) / 1000;
  if (later > 0) parts.push(`${(later / seconds).toFixed(1)} tokens/s`);
  parts.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
  if (dropped_messages) parts.push(`the oldest ${dropped_messages} messages no longer fit`);
  if (finish === "length") parts.push("cut off at the length limit");
  return parts.join(" · ");
}

async function stream(content, answer) {
  const body = {
    model: $("model").value,
    session_id: session,
    messages: [{ role: "user", content }],
    truncation: "auto",
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
  const footer = add(answer.article, "div", "figures", "Reading…");
  const view = $("messages");
  view.scrollTop = view.scrollHeight;
  let first;
  for await (const chunk of events(await call("POST", "v1/chat/completions", body, reply.signal))) {
    const follows = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    const [{ delta, finish_reason }] = chunk.choices;
    first ??= { time: performance.now(), tokens: chunk.usage.completion_tokens };
    if (delta.reasoning) answer.reasoning.append(delta.reasoning);
    if (delta.content) answer.content.append(delta.content);
    footer.textContent = figures(chunk, first, finish_reason);
    if (follows) view.scrollTop = view.scrollHeight;
  }
}

async function send() {
  const content = $("text").value.trim();
  if (!content || reply) return;
  reply = new AbortController();
  $("text").value = "";
  showControls();
  const question = showMessage({ role: "user", content });
  const answer = showMessage({ role: "assistant" });
  try {
    if (!session) choose((await json("POST", "v1/sessions", {})).id);
    await stream(content, answer);
  } catch (error) {
    if (error.name === "AbortError") {
      add(answer.article, "div", "figures", "Stopped. This turn was not kept.");
      return;
    }
    question.article.remove();
    answer.article.remove();
    $("text").value ||= content;
    throw error;
  } finally {
    reply = null;
    showControls();
    await showSessions();
  }
}

async function start() {
  const { data } = await json("GET", "v1/models");
  $("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
  const id = decodeURIComponent(location.hash.slice(1));
  await show(null);
  if (id) await show(await json("GET", sessionPath(id)));
}

function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    $("problem").hidden = true;
    try {
      await action();
    } catch (error) {
      Object.assign($("problem"), { textContent: error.message, hidden: false });
    }
  };
}

$("composer").onsubmit = reporting(send);
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) reporting(send)(event);
};
$("stop").onclick = () => reply?.abort();
$("new").onclick = reporting(() => show(null));
for (const action of ["rewind", "fork"])
  $(action).onclick = reporting(async () =>
    show(await json("POST", `${sessionPath(session)}/${action}`, {})),
  );
$("delete").onclick = reporting(async () => {
  if (!confirm("Delete this chat?")) return;
  await call("DELETE", sessionPath(session));
  await show(null);
});
$("key-form").onsubmit = reporting(() => {
  sessionStorage.setItem("key", $("key").value);
  return start();
});
reporting(start)();
