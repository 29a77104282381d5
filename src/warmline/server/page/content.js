// A message's content is text or, if it has images, a list of parts as in OpenAI's API.

const partsOf = (content) => (Array.isArray(content) ? content : [{ text: content ?? "" }]);

export const textOf = (content) =>
  partsOf(content)
    .flatMap(({ text }) => text ?? [])
    .join("\n");

export const imagesOf = (content) => partsOf(content).flatMap((part) => part.image_url?.url ?? []);

export function contentOf(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return images.length ? [...parts, { type: "text", text }] : text;
}
