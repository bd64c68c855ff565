// What every page uses. Whatever the model or the server says reaches a page through textContent, and so stays text.
"use strict";
const $ = (id) => document.getElementById(id);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function showError(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${$("key").value.trim()}` } });
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error("Enter this server's API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
