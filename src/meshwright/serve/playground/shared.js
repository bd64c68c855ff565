// What every page uses. Whatever the model or the server says reaches a page through textContent, and so stays text.
"use strict";
const $ = (id) => document.getElementById(id);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function showError(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

// A browser may refuse a page its storage.
function unlessBlocked(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const wrongKey = new Error("That API key is wrong.");
  if (/[^!-~]/.test(key)) throw wrongKey; // No server takes one with such characters, and fetch would refuse some.
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${key}` } });
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw key ? wrongKey : new Error("Enter this server's API key.");
  }
  if (!response.ok || response.headers.get("Content-Type")?.startsWith("text/html")) {
    const refusal = await response.json().catch(() => null);
    const fromElsewhere = `Something between this page and the server, such as a proxy, answered with status ${response.status}.`;
    throw new Error(refusal?.error?.message ?? fromElsewhere);
  }
  if (key) unlessBlocked(() => sessionStorage.setItem("meshwright:key", key));
  return response;
}

// The key is kept for this tab alone. Enter in its field checks it, and sends nothing else.
$("key").value = unlessBlocked(() => sessionStorage.getItem("meshwright:key")) ?? "";
$("key").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  $("key").onchange();
};
