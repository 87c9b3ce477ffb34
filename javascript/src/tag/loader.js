// The inline part of the snippet. It loads the script without blocking the page, and stands in for it until then.
// Its settings are the attributes of its tag, so its text is constant and a Content Security Policy can hash it.

import { parseConsent, tryAccess } from "../browser/storage.js";
import { readCookie } from "../browser/visitor.js";
import { buildFallback } from "../decision.js";
import { generateVisitorId } from "../visitor_id.js";
import { fillUnitInputs } from "./elements.js";

/**
 * @typedef {object} LoaderState
 * @property {DOMStringMap} settings
 * @property {string} scriptUrl
 * @property {string} newId The id that a new visitor gets.
 * @property {(() => void)[]} calls The calls that were made on the stub, in order.
 * @property {Promise<unknown>} [deadline] Resolves `timeout` after the start. Absent once the elements are revealed.
 * @property {() => void} revealElements
 */
/** @typedef {import("../../types/browser.js").Banditd & { loader?: LoaderState }} Stub */

/** A script that takes a larger share of the timeout leaves no time for the decisions. */
const SCRIPT_TIMEOUT_SHARE = 0.8;

function startLoader() {
  const settings = /** @type {HTMLScriptElement} */ (document.currentScript).dataset;
  const timeout = Number(settings.timeout) || 1000;
  let { unitId, consent = "true" } = settings;
  let isUnitIdRead = false;
  // The checkout needs the id of an enrolled visitor even if the script never loads.
  const fillInputs = () => fillUnitInputs(stub);

  // Unlike a style element, a constructed sheet needs no exception in a Content Security Policy.
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("[data-banditd]{visibility:hidden}");
  document.adoptedStyleSheets.push(sheet);

  /** @type {LoaderState} */
  const loader = {
    settings,
    scriptUrl: new URL(settings.src ?? "", location.href).href,
    newId: generateVisitorId(),
    calls: [],
    deadline: new Promise((resolve) => setTimeout(resolve, timeout)),
    revealElements: () => sheet.replaceSync(""),
  };

  // A hung script element, even an async one, delays the page's `load` event, and in Firefox so does an import.
  // `fetch` does not, and leaves the script in the HTTP cache.
  const scriptWait = new Promise((resolve) => {
    fetch(loader.scriptUrl)
      .then((response) => response.text())
      .then(() => import(loader.scriptUrl))
      .catch(resolve);
    setTimeout(resolve, SCRIPT_TIMEOUT_SHARE * timeout);
  }).then(() => {
    loader.deadline = undefined;
    loader.revealElements();
    fillInputs();
    if (!stub.subscribe) new MutationObserver(fillInputs).observe(document, { childList: true, subtree: true });
  });

  /** @type {any} It has the members of `Stub` once the loop below has run. */
  const stub = (window.banditd = /** @type {any} */ ({
    loader,
    context: {},
    get unitId() {
      // The script stores a new id when it is first read.
      if (!isUnitIdRead) loader.calls.push(() => stub.unitId);
      isUnitIdRead = true;
      return (
        unitId ||
        (parseConsent(consent) && (readCookie() || tryAccess(() => JSON.parse(localStorage["banditd.unit"])))) ||
        loader.newId
      );
    },
    set unitId(id) {
      unitId = `${id ?? ""}`;
      loader.calls.push(() => (stub.unitId = id));
    },
  }));

  for (const method of ["choose", "reward", "identify", "consent"]) {
    stub[method] = (/** @type {any[]} */ ...parameters) =>
      new Promise((resolve) => {
        const [value, options] = parameters;
        const isChoose = method === "choose";
        let isPending = true;
        if (method === "consent") consent = value;
        if (method === "identify") unitId = `${value ?? ""}`;
        // A `choose` that has returned its fallback must not enrol the visitor later.
        loader.calls.push(() => (isPending || !isChoose) && resolve(stub[method].apply(stub, parameters)));
        scriptWait.then(() => {
          isPending = false;
          resolve(isChoose ? buildFallback(value, options?.fallback ?? null) : undefined);
        });
      });
  }

  for (const type of ["DOMContentLoaded", "submit"]) addEventListener(type, fillInputs, true);
}

// A page that is updated in place may run the snippet again.
if (!window.banditd?.choose) startLoader();
