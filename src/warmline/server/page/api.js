// Calls the server. Every failure is an ApiError, whose status is 0 if no answer came.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const unreachable = () => new ApiError("The server can't be reached. Your text is kept here.", 0);

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

export function useKey(key) {
  const odd = key.trim().match(/[^ -~]/u);
  if (odd) throw new ApiError(`A key can't hold "${odd[0]}". Copying may have changed it.`, 401);
  sessionStorage.setItem("key", key.trim());
}

export async function json(method, path, body) {
  const response = await call(method, path, body);
  return response.json().catch(() => Promise.reject(unreachable()));
}

// Resolves once the server has accepted the request, to its server-sent events.
export async function stream(path, body, signal) {
  return events(await call("POST", path, body, signal));
}

async function call(method, path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(
    () => Promise.reject(unreachable()),
  );
  if (response.ok) return response;
  if (response.status === 401)
    throw new ApiError(key ? "That key is wrong." : "This server needs an API key.", 401);
  const { error } = await response.json().catch(() => ({})); // a proxy answers in HTML
  throw error ? new ApiError(error.message, response.status) : unreachable();
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw unreachable();
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, 500);
      yield event;
    }
  }
}
