// Behaviour that all pages share: copy buttons, focusing the first error, drafts, and cleaning up the URL.
import { getElement, listElements } from "./dom.js";
import { enableDrafts } from "./drafts.js";

const COPY_FEEDBACK_MS = 2500;

document.addEventListener("click", async ({ target: button }) => {
  if (!(button instanceof HTMLElement) || !button.dataset.copy) return;
  const source = getElement(`#${button.dataset.copy}`, HTMLElement);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // The Clipboard API is unavailable over plain HTTP, so select the text for the user to copy.
    getSelection()?.selectAllChildren(source);
    button.textContent = "Selected: now copy";
  }
  setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MS);
});

// Wait for `pageshow`: any earlier, the browser's scroll to the URL fragment would reset the focus.
addEventListener("pageshow", ({ persisted }) => {
  // A page from the back-forward cache has outdated values, and a nonce that may have been used.
  if (persisted) location.reload();
  const fieldErrors = listElements("[aria-invalid], .error", HTMLElement);
  const formErrors = listElements("[role=alert]", HTMLElement);
  (fieldErrors[0] ?? formErrors[0])?.focus();
});

// Replace the history entry, so that a reload neither repeats the notice nor resubmits the form that created a key.
const url = new URL(location.href);
const hasSucceeded = url.searchParams.has("done") || document.querySelector(".issued-key") !== null;
if (hasSucceeded) {
  url.searchParams.delete("done");
  history.replaceState(null, "", url);
}
enableDrafts(hasSucceeded);
