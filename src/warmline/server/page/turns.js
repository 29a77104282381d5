// A turn in flight belongs to its chat, whichever chat is on screen.
//
// The server stores a turn only once it is whole. Until then the browser keeps a copy, and after a
// stop, a reload or a lost connection, `settle` adds that copy to the session.
import { json, sessionPath, stream } from "./api.js";
import { textOf } from "./content.js";
import { unsavedTurns } from "./local.js";

const SAVE_INTERVAL_MS = 300;

const running = new Map(); // by chat id: { turn, controller }

export const isRunning = (id) => running.has(id);
export const stop = (id) => running.get(id)?.controller.abort();
export const unsavedTurn = (id) => running.get(id)?.turn ?? unsavedTurns.get(id);

export const asMessages = (turn) => [
  { role: "user", content: turn.question },
  { role: "assistant", content: turn.content, reasoning_content: turn.reasoning || undefined },
];

// Without its images, if the browser's store has no room for them.
function keep(id, turn) {
  try {
    unsavedTurns.set(id, turn);
  } catch {
    unsavedTurns.set(id, { ...turn, question: textOf(turn.question) });
  }
}

// Calls `onChange(turn, chunk)` as the reply grows. If the server refuses the turn, nothing is kept,
// and the error has `isRefusal` set.
export async function run(session, question, fields, onChange) {
  const { id, messages } = session;
  const turn = { question, reasoning: "", content: "", index: messages.length };
  const controller = new AbortController();
  const body = {
    ...fields,
    session_id: id,
    messages: [{ role: "user", content: question }],
    truncation: "auto",
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
  let chunks;
  let saved = 0;
  try {
    keep(id, turn);
    running.set(id, { turn, controller });
    onChange(turn);
    chunks = await stream("v1/chat/completions", body, controller.signal);
    for await (const chunk of chunks) {
      const [{ delta }] = chunk.choices;
      turn.reasoning += delta.reasoning ?? "";
      turn.content += delta.content ?? "";
      if (performance.now() - saved > SAVE_INTERVAL_MS) {
        keep(id, turn);
        saved = performance.now();
      }
      onChange(turn, chunk);
    }
    unsavedTurns.set(id, null);
  } catch (error) {
    error.isRefusal = !chunks && !controller.signal.aborted;
    keep(id, error.isRefusal ? null : { ...turn, isOver: true });
    if (!controller.signal.aborted) throw error;
  } finally {
    running.delete(id);
  }
}

// Returns the session, with any interrupted turn added. A turn that is not known to be over may be
// running in another tab, so it is left alone unless the caller is about to change the session.
export async function settle(id, isChanging = false) {
  const session = await json("GET", sessionPath(id));
  const turn = unsavedTurns.get(id);
  if (!turn || running.has(id) || !(turn.isOver || isChanging)) return session;
  const isStored = session.messages
    .slice(turn.index)
    .some(({ content }) => textOf(content) === textOf(turn.question));
  const [question, reply] = asMessages(turn);
  const body = { append: [question, { ...reply, interrupted: true }], revision: session.revision };
  try {
    const settled = isStored ? session : await json("PATCH", sessionPath(id), body);
    unsavedTurns.set(id, null);
    return settled;
  } catch (error) {
    if (error.status === 409) return settle(id, isChanging); // the turn or another tab was first
    throw error;
  }
}

addEventListener("pagehide", () => {
  for (const [id, { turn }] of running) keep(id, { ...turn, isOver: true });
});
