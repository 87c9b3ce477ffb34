// The browser client: which unit the visitor is, and the public methods.

import { buildFallback } from "../decision.js";
import { generateVisitorId } from "../visitor_id.js";
import { createDecisions } from "./decisions.js";
import { createOutbox } from "./outbox.js";
import { syncPreview } from "./preview.js";
import { createStorage, parseConsent } from "./storage.js";
import { createTransport, warn } from "./transport.js";
import { createVisitor } from "./visitor.js";

/** @import { Banditd, Context, Decision, Options } from "../../types/browser.js" */

/** How long after the page's `load` event a consent tool may take to report a choice that it has stored. */
const CONSENT_DELAY_MS = 300;

/**
 * @param {Options} options
 * @param {string} scriptUrl
 * @param {{ newId?: string, deadline?: Promise<unknown> }} loaderState What the snippet's loader has started.
 * @returns {Banditd}
 */
export function createClient(
  { key, url, unitId, token, context, consent = true, cookieDomain, timeout = 1000 },
  scriptUrl,
  loaderState = {},
) {
  const isBrowser = !!globalThis.document;
  const storage = createStorage(parseConsent(consent));
  const transport = createTransport(key, url, scriptUrl);
  const visitor = createVisitor(storage, cookieDomain, loaderState.newId);
  const outbox = createOutbox(storage, transport);
  const channel = isBrowser ? new BroadcastChannel("banditd") : undefined;
  /** @type {Map<string, string>} */
  const forcedVariants = new Map();
  /** @type {Set<() => void>} */
  const listeners = new Set();
  const notifyListeners = () => listeners.forEach((listener) => listener());
  /** An id that is never enrolled, so that a purchase under it is not counted. */
  const uncountedId = "qa-" + generateVisitorId();

  /** The site's own id for the visitor, or "". */
  let ownId = "";
  /** @type {string | undefined} The visitor id, while the service has not acknowledged its link to `ownId`. */
  let unlinkedId;
  /** @type {Promise<void> | undefined} Resolves after the first attempt to link. */
  let linkAttempt;
  let hasShownDecision = false;
  /** @type {string[]} The experiments whose requests have timed out. The service may have enrolled the unit in them. */
  let timedOutExperiments = [];

  /** @type {(value?: unknown) => void} */
  let endConsentWait;
  const consentWait = new Promise((resolve) => {
    endConsentWait = resolve;
    if (!isBrowser || storage.consent === true) return resolve(0);
    const startTimer = () => setTimeout(resolve, CONSENT_DELAY_MS);
    setTimeout(resolve, timeout / 2);
    if (document.readyState === "complete") startTimer();
    else addEventListener("load", startTimer);
  });

  const getUnitId = () => (forcedVariants.size ? uncountedId : unlinkedId || ownId || visitor.getId());
  /** @param {string | undefined} id */
  const isStoredUnit = (id) => !!id && (id === storage.loadItem("unit") || id === storage.loadItem("linked"));
  const isUnitKnown = () => forcedVariants.size || ownId || visitor.loadId();
  // Such an id may have only decisions that the visitor has not seen, so no purchase must be credited to it.
  const mayBeUnexposed = () => !ownId && timedOutExperiments.length && !hasShownDecision && visitor.isNew();

  /** @param {Map<string, unknown>} batch The experiments to request. */
  async function resolveUnitId(batch) {
    // An id that is generated before the consent tool has answered would enrol a returning visitor a second time.
    if (linkAttempt || !isUnitKnown()) await consentWait;
    // A slow link must not use up the timeout. Until it is acknowledged, requests carry the visitor id.
    if (unlinkedId) await Promise.race([linkAttempt, new Promise((resolve) => setTimeout(resolve, timeout / 4))]);
    // The id is kept only if this request shows every variant that it may have been assigned.
    if (mayBeUnexposed() && timedOutExperiments.some((experiment) => !batch.has(experiment))) {
      timedOutExperiments = [];
      visitor.resetId();
    }
    if (isUnitKnown() || storage.consent !== "pending") return getUnitId();
  }

  const decisions = createDecisions({
    storage,
    transport,
    forcedVariants,
    timeout,
    isStoredUnit,
    resolveUnitId,
    onTimeout(experiments) {
      timedOutExperiments.push(...experiments);
      // The listeners run after the callers of `choose`, which must first record their fallbacks.
      setTimeout(notifyListeners);
    },
    initialDeadline: loaderState.deadline,
  });

  function applyConsent() {
    if (storage.consent === true && visitor.syncId() && !ownId) {
      if (hasShownDecision) warn('late consent: start with consent "pending"');
      decisions.clearEntries();
    }
    if (isBrowser) syncPreview(forcedVariants, storage, cookieDomain);
    outbox.resendConversions();
  }

  function withdrawConsent() {
    storage.consent = false;
    visitor.eraseStorage();
    storage.clearArea("sessionStorage");
  }

  /**
   * Link the visitor id to `id`, and retry until the service answers.
   * @type {(id: string, alias: string, token: string, onAttempt: () => void) => Promise<void>}
   */
  async function linkVisitor(id, alias, token, onAttempt) {
    unlinkedId = alias;
    const status = await transport.deliverRequest("units/link", { unit_id: id, alias, token }, onAttempt);
    if (status && id === ownId) {
      unlinkedId = undefined;
      if (status === 200) storage.saveItem("linked", id);
      // The visitor id belongs to another account, which has used this browser before.
      if (status === 409) visitor.resetId();
      // The account may have an earlier decision from another device, which now applies.
      if (status === 200 || status === 409) decisions.clearEntries();
      notifyListeners();
    }
    onAttempt();
  }

  /** @type {(id: Options["unitId"], token?: string) => void} */
  function setOwnId(id, token) {
    const previousId = ownId;
    ownId = `${id ?? ""}`;
    // Without a link, the account is enrolled again, and its purchase does not reach the visitor's decisions.
    if (ownId && !previousId && !token && visitor.findId() && !isStoredUnit(ownId)) {
      warn("unitId needs a link token or a server link");
    }
    // An anonymous visitor who signs in keeps the decisions that this page has shown.
    if (previousId && previousId !== ownId) {
      unlinkedId = undefined;
      decisions.clearEntries();
    }
  }

  /** @type {Banditd} */
  const client = {
    get context() {
      return context;
    },

    set context(attributes) {
      context = attributes;
      notifyListeners();
    },

    get unitId() {
      return forcedVariants.size || mayBeUnexposed() ? uncountedId : ownId || visitor.getId();
    },

    set unitId(id) {
      setOwnId(id);
      notifyListeners();
    },

    /**
     * @param {string} experiment
     * @param {{ fallback?: string | null, context?: Context }} options
     * @returns {Promise<Decision<any, any>>} The declared overloads narrow the type parameters.
     */
    async choose(experiment, { fallback = null, context: attributes } = {}) {
      if (typeof experiment !== "string" || !/^[\w.:-]{1,100}$/.test(experiment)) {
        warn("invalid experiment id:", experiment);
        return buildFallback(experiment, fallback);
      }
      const entry = decisions.requestEntry(experiment, { ...context, ...attributes });
      const decision = await entry.promise;
      // The unit has changed during the request, so this is not the variant that a purchase would be credited to.
      if (decision && decisions.entriesByExperiment.get(experiment) !== entry && entry.unitId !== getUnitId()) {
        return client.choose(experiment, { fallback: /** @type {string} */ (fallback), context: attributes });
      }
      if (decision?.decision_id && !hasShownDecision) {
        hasShownDecision = true;
        // `unitId` has changed.
        if (timedOutExperiments.length) setTimeout(notifyListeners);
      }
      return decision ?? buildFallback(experiment, fallback, entry.failure);
    },

    async reward(experiment, { goal } = {}) {
      if (forcedVariants.size) return;
      const entry = decisions.entriesByExperiment.get(experiment);
      const id = entry?.unitId || getUnitId();
      // A click on the fallback says nothing about the variant that the service may have assigned.
      if (entry && !decisions.loadDecision(experiment, id) && !(await entry.promise) && entry.failure) return;
      outbox.sendConversion(experiment, entry?.unitId || id, goal, isStoredUnit(id));
    },

    async identify(id, token) {
      const isNewId = `${id ?? ""}` !== ownId;
      if (id == null && (ownId || storage.loadItem("linked"))) {
        visitor.resetId();
        decisions.clearEntries();
      }
      setOwnId(id, token);
      const linkedId = ownId;
      if (linkedId && token && (isNewId || !unlinkedId) && !forcedVariants.size) {
        linkAttempt = consentWait.then(() => {
          const alias = visitor.findId();
          if (alias && linkedId === ownId && storage.loadItem("linked") !== linkedId) {
            return new Promise((resolve) => linkVisitor(linkedId, alias, token, resolve));
          }
        });
      }
      notifyListeners();
      await linkAttempt;
    },

    consent(value) {
      storage.consent = parseConsent(value);
      if (storage.consent) {
        applyConsent();
      } else {
        withdrawConsent();
        channel?.postMessage(0);
      }
      if (storage.consent !== "pending") endConsentWait();
      notifyListeners();
    },

    subscribe(listener) {
      listeners.add(listener);
      return () => void listeners.delete(listener);
    },
  };

  // Another tab of the site has withdrawn consent.
  if (channel) channel.onmessage = withdrawConsent;
  applyConsent();
  if (unitId != null) client.identify(unitId, token);
  return client;
}
