// A model's Markdown, as elements. HTML in it is shown as text, and the result is sanitised as well.
import { add, addCopyButton } from "./dom.js";
import hljs from "./vendor/highlight.js";
import { Marked } from "./vendor/marked.js";

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} }, // find no HTML, so that it is escaped like any other text
  walkTokens(token) {
    // Loading an image would tell its host what a reply says.
    if (token.type === "image") token.type = "link";
  },
});

const SANITIZER = {
  ALLOWED_TAGS: `a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre span strong table
    tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["align", "checked", "class", "disabled", "href", "start", "type"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:|[\w-]+$)/i, // the last is for attributes that aren't links
  RETURN_DOM_FRAGMENT: true,
};

const sources = new WeakMap(); // the HTML that each block was made from

// Blocks that have not changed are left alone, so that a selection survives a growing reply.
export function showMarkdown(parent, text) {
  const tokens = marked.lexer(text).filter(({ type }) => type !== "space");
  marked.walkTokens(tokens, marked.defaults.walkTokens);
  tokens.forEach((token, index) => {
    const block = parent.children[index] ?? add(parent, "div");
    const html = marked.parser([token]);
    if (sources.get(block) === html) return;
    sources.set(block, html);
    block.replaceChildren(DOMPurify.sanitize(html, SANITIZER));
    block.querySelectorAll("pre > code").forEach(decorateCode);
    for (const link of block.querySelectorAll("a"))
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  });
  while (parent.children.length > tokens.length) parent.lastChild.remove();
}

function decorateCode(code) {
  const language = code.className.replace("language-", "");
  const text = code.textContent.replace(/\n$/, "");
  if (hljs.getLanguage(language))
    code.replaceChildren(DOMPurify.sanitize(hljs.highlight(text, { language }).value, SANITIZER));
  const bar = add(code.parentNode, "div", "code-bar", language);
  addCopyButton(bar, text);
  code.before(bar);
}
