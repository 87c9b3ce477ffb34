// Polls the current URL and updates each `data-refreshable` element. The DOM is patched in place, which
// preserves the focus, the scroll position and typed text.
import { getElement, listElements } from "./dom.js";

export const REQUEST_TIMEOUT_MS = 15_000;
const SEARCH_DEBOUNCE_MS = 200;
const DEFAULT_REFRESH_SECONDS = 3;

const refreshSeconds = listElements("[data-refresh-seconds]", HTMLElement)[0]?.dataset.refreshSeconds;
const refreshIntervalMs = 1000 * Number(refreshSeconds ?? DEFAULT_REFRESH_SECONDS);
const isErrorPage = document.querySelector("[data-retry]") !== null;
const staleWarning = getElement("#stale", HTMLElement);
const searchForm = listElements("[role=search]", HTMLFormElement).at(0);
let refreshedAt = new Date();
let latestRequestId = 0;
let searchTimer = 0;

/** @param {Node} node */
const hasFocus = (node) => node.contains(document.activeElement);
/** @param {Node} node */
const getNodeId = (node) => (node instanceof Element ? node.id : "");

/** @param {Node} node */
function hasSelection(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/**
 * Make `oldNode` equal to `newNode`, keeping every element whose tag and id are unchanged.
 * @param {ChildNode} oldNode
 * @param {ChildNode} newNode
 */
function patchNode(oldNode, newNode) {
  if (oldNode.isEqualNode(newNode)) return;
  const areElements = oldNode instanceof Element && newNode instanceof Element;
  if (!areElements || oldNode.nodeName !== newNode.nodeName || oldNode.id !== newNode.id) {
    oldNode.replaceWith(newNode);
    return;
  }
  // Skip a focused form, so that Pause does not become Resume just as the user presses it.
  if (oldNode.nodeName === "FORM" && hasFocus(oldNode)) return;
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  patchChildren(oldNode, newNode);
}

/**
 * @param {Element} oldParent
 * @param {Element} newParent
 */
function patchChildren(oldParent, newParent) {
  const oldNodes = [...oldParent.childNodes];
  const newNodes = [...newParent.childNodes];
  // Moving a node would blur it, so the nodes before and after the focused one are patched separately.
  const oldFocusIndex = oldNodes.findIndex((node) => getNodeId(node) && hasFocus(node));
  const focusedNode = oldNodes[oldFocusIndex];
  const newFocusIndex = focusedNode ? newNodes.findIndex((node) => getNodeId(node) === getNodeId(focusedNode)) : -1;
  if (newFocusIndex < 0) {
    patchRange(oldParent, oldNodes, newNodes, null);
  } else {
    patchRange(oldParent, oldNodes.slice(0, oldFocusIndex), newNodes.slice(0, newFocusIndex), focusedNode);
    patchRange(oldParent, oldNodes.slice(oldFocusIndex), newNodes.slice(newFocusIndex), null);
  }
}

/**
 * Patch siblings pairwise. Extra new nodes are inserted before `nextSibling`, and extra old nodes are removed.
 * @param {Element} parent
 * @param {ChildNode[]} oldNodes
 * @param {ChildNode[]} newNodes
 * @param {ChildNode | null} nextSibling
 */
function patchRange(parent, oldNodes, newNodes, nextSibling) {
  for (const [index, newNode] of newNodes.entries()) {
    if (index < oldNodes.length) patchNode(oldNodes[index], newNode);
    else parent.insertBefore(newNode, nextSibling);
  }
  for (const oldNode of oldNodes.slice(newNodes.length)) oldNode.remove();
}

/**
 * Patch all changed elements, or none if one of them contains selected text. A partial update could show one
 * variant's name next to another's numbers.
 * @param {Document} newDocument
 */
function patchPage(newDocument) {
  // The nonce stays the same, so that a refresh between the clicks of a double click causes no second action.
  const nonce = document.querySelector("[name=nonce]")?.getAttribute("value");
  if (nonce) for (const input of newDocument.querySelectorAll("[name=nonce]")) input.setAttribute("value", nonce);
  const changes = listElements("[data-refreshable]", Element).flatMap((oldElement) => {
    const newElement = newDocument.getElementById(oldElement.id);
    return newElement && !oldElement.isEqualNode(newElement) ? [{ oldElement, newElement }] : [];
  });
  if (changes.some(({ oldElement }) => hasSelection(oldElement))) {
    showStaleWarning("Updates are paused while you have text selected.");
    return;
  }
  for (const { oldElement, newElement } of changes) patchNode(oldElement, newElement);
  refreshedAt = new Date();
  staleWarning.hidden = true;
  document.dispatchEvent(new Event("refreshed"));
}

/** @param {string} reason */
function showStaleWarning(reason) {
  const text = `${reason} These results are from ${refreshedAt.toISOString().slice(11, 19)} UTC.`;
  // Screen readers announce every assignment to a status region.
  if (staleWarning.textContent !== text) staleWarning.textContent = text;
  staleWarning.hidden = false;
}

async function refreshPage() {
  const requestId = ++latestRequestId;
  const response = await fetch(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(() => null);
  const html = await response?.text().catch(() => null);
  // A newer request, such as one for a changed search, supersedes this one.
  if (requestId !== latestRequestId) return;
  if (isErrorPage) {
    if (html && response && response.status < 500) location.reload();
  } else if (response?.redirected) {
    showStaleWarning("You are signed out: reload to sign in again.");
  } else if (response?.status === 404) {
    showStaleWarning("This experiment has been deleted.");
  } else if (!html || !response?.ok) {
    showStaleWarning(response?.status === 503 ? "The database is unreachable." : "banditd is not responding.");
  } else {
    patchPage(new DOMParser().parseFromString(html, "text/html"));
  }
}

async function pollPage() {
  if (!document.hidden) await refreshPage();
  setTimeout(pollPage, refreshIntervalMs);
}

searchForm?.addEventListener("input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    const fields = [...new FormData(searchForm)].map(([name, value]) => [name, String(value)]);
    history.replaceState(null, "", `?${new URLSearchParams(fields)}`);
    refreshPage();
  }, SEARCH_DEBOUNCE_MS);
});

if (refreshSeconds || isErrorPage) setTimeout(pollPage, refreshIntervalMs);
