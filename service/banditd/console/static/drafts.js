// Keeps the unsaved input of a `data-draft` form in the tab's session storage, and restores it on return.
import { listElements } from "./dom.js";
import { addRow } from "./rows.js";

const SUBMITTED_KEY = "submitted";
const storageKey = `draft:${location.pathname}`;

/** @typedef {{ values: Record<string, string>, original: string }} Draft */

/** @param {HTMLFormElement} form */
const getOriginalInput = (form) => listElements("[name=original]", HTMLInputElement, form).at(0);

/**
 * @param {HTMLFormElement} form
 * @param {string} name
 */
const listControls = (form, name) =>
  /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll(`[name="${CSS.escape(name)}"]:not([type=hidden])`)]);

/**
 * Return the name of the setting that a field belongs to: its group of rows, or else its own name.
 * @param {string} name
 */
const getSetting = (name) => name.replace(/\.\d+\..*/, "");

/**
 * Store the fields of the given settings, with the digests that the server compares to detect a conflict.
 * @param {HTMLFormElement} form
 * @param {Set<string>} settings
 */
function saveDraft(form, settings) {
  const entries = [...new FormData(form)].filter(([name]) => settings.has(getSetting(name)));
  const draft = { values: Object.fromEntries(entries), original: getOriginalInput(form)?.value ?? "" };
  sessionStorage.setItem(storageKey, JSON.stringify(draft));
}

/**
 * Fill in the draft's values, and return the settings in which they differ from the page's.
 * @param {HTMLFormElement} form
 * @param {Draft} draft
 */
function restoreDraft(form, { values, original }) {
  const restored = /** @type {Set<string>} */ (new Set());
  for (const [name, value] of Object.entries(values)) {
    const rows = form.querySelector(`[data-rows="${CSS.escape(getSetting(name))}"]`);
    const rowIndex = Number(/\.(\d+)\./.exec(name)?.[1]);
    while (rows && rows.children.length <= rowIndex) addRow(rows);
    for (const control of listControls(form, name)) {
      const isCheckable = control.type === "radio" || control.type === "checkbox";
      if (isCheckable ? control.checked === (control.value === value) : control.value === value) continue;
      Object.assign(control, isCheckable ? { checked: control.value === value } : { value }, { disabled: false });
      for (const details of listElements("details", HTMLDetailsElement, form)) details.open ||= details.contains(control);
      restored.add(getSetting(name));
    }
  }
  const originalInput = getOriginalInput(form);
  if (originalInput) {
    const digests = new URLSearchParams(originalInput.value);
    for (const setting of restored) digests.set(setting, new URLSearchParams(original).get(setting) ?? "");
    originalInput.value = String(digests);
  }
  return restored;
}

/** @param {HTMLFormElement} form */
function keepDraft(form) {
  const editedSettings = /** @type {Set<string>} */ (new Set());
  const draft = /** @type {Draft | null} */ (JSON.parse(sessionStorage.getItem(storageKey) ?? "null"));
  if (draft && form.querySelector(":scope > [role=alert]")) {
    // The response to a rejected submission already has the input, possibly in renumbered rows.
    for (const name of Object.keys(draft.values)) editedSettings.add(getSetting(name));
    saveDraft(form, editedSettings);
  } else if (draft) {
    for (const setting of restoreDraft(form, draft)) editedSettings.add(setting);
    for (const notice of listElements(".restored", HTMLElement, form)) notice.hidden = !editedSettings.size;
    form.dispatchEvent(new Event("input", { bubbles: true }));
  }
  form.addEventListener("input", ({ target }) => {
    const name = target instanceof Element && target !== form && target.getAttribute("name");
    if (name) saveDraft(form, editedSettings.add(getSetting(name)));
  });
  form.addEventListener("submit", () => sessionStorage.setItem(SUBMITTED_KEY, storageKey));
  for (const link of listElements("[data-discard]", HTMLElement, form)) {
    link.addEventListener("click", () => sessionStorage.removeItem(storageKey));
  }
}

/**
 * @param {boolean} hasSucceeded Whether this page confirms an action.
 */
export function enableDrafts(hasSucceeded) {
  if (location.pathname === "/console/sign-in" && hasSucceeded) sessionStorage.clear();
  if (hasSucceeded) sessionStorage.removeItem(sessionStorage.getItem(SUBMITTED_KEY) ?? "");
  sessionStorage.removeItem(SUBMITTED_KEY);
  listElements("[data-draft]", HTMLFormElement).forEach(keepDraft);
}
