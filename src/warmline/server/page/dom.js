// Text reaches the page through textContent, so it is never read as markup. markdown.js alone makes HTML.

export const $ = (id) => document.getElementById(id);

export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

// The page's policy lets only data: URLs load.
export function addImage(parent, src) {
  return Object.assign(add(parent, "img"), { src, alt: "An attached image" });
}

export function addButton(parent, label, action) {
  return Object.assign(add(parent, "button", "", label), { onclick: reporting(action) });
}

export function addCopyButton(parent, text) {
  const button = addButton(parent, "Copy", async () => {
    await copy(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

// An event handler that shows its action's error in plain words.
export function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    $("problem").hidden = true;
    try {
      await action(event);
    } catch (error) {
      report(error);
    }
  };
}

export function report(error) {
  $("problem").firstChild.textContent = error.message;
  $("retry").hidden = error.status !== 0;
  $("problem").hidden = false;
  if (error.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
  }
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers withhold that from plain HTTP, as on a server down the hall.
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", write, { once: true });
  document.execCommand("copy");
}
