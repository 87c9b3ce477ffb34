// Requests decisions in batches, and keeps them for the page and in storage.

import { warn } from "./transport.js";

/** @import { Context, Decision } from "../../types/browser.js" */
/**
 * @typedef {object} Entry One experiment on this page.
 * @property {Promise<Decision | undefined>} promise Resolves to undefined if the caller must show its fallback.
 * @property {(decision?: Decision) => void} resolve
 * @property {string} contextKey
 * @property {string} [unitId] The unit that the request was sent for.
 * @property {boolean} [isIneligible] Another context may get another decision.
 * @property {boolean} [isStale] The next `choose` sends a new request.
 * @property {"fallback" | "pending"} [failure] Why the service has not answered.
 */

const MAX_BATCH_SIZE = 100;

/**
 * Keep arrays, finite numbers and null. The rest become strings, because `JSON.stringify` throws on a BigInt.
 * @type {(value: unknown) => any}
 */
const encodeAttribute = (value) =>
  Array.isArray(value) ? value.map(encodeAttribute) : Number.isFinite(value) || value == null ? value : `${value}`;

/**
 * @param {object} options
 * @param {import("./storage.js").ConsentStorage} options.storage
 * @param {import("./transport.js").Transport} options.transport
 * @param {Map<string, string>} options.forcedVariants
 * @param {number} options.timeout In milliseconds.
 * @param {(unitId: string | undefined) => boolean} options.isStoredUnit
 * @param {(batch: Map<string, Entry>) => Promise<string | undefined>} options.resolveUnitId Resolves to undefined
 * while consent is pending.
 * @param {(experiments: Iterable<string>) => void} options.onTimeout
 * @param {Promise<unknown>} [options.initialDeadline] Also ends the requests that are made in the current task.
 */
export function createDecisions({
  storage,
  transport,
  forcedVariants,
  timeout,
  isStoredUnit,
  resolveUnitId,
  onTimeout,
  initialDeadline,
}) {
  /** @type {Map<string, Entry>} */
  const entries = new Map();
  /** @type {Map<string, Map<string, Entry>>} The unsent batches, by context. */
  const batches = new Map();
  if (initialDeadline) setTimeout(() => (initialDeadline = undefined));

  /** @type {(experiment: string, unitId: string | undefined) => Decision | undefined} */
  const loadDecision = (experiment, unitId) => {
    const decision = isStoredUnit(unitId) && storage.loadItem("last." + experiment);
    return decision ? { ...decision, reason: "remembered" } : undefined;
  };

  /**
   * Resolve every entry of `batch` within `timeout` milliseconds.
   * @param {Map<string, Entry>} batch
   * @param {Context} context
   * @param {Promise<unknown>} [deadline]
   */
  async function sendBatch(batch, context, deadline) {
    const controller = new AbortController();
    // The service retracts a new decision if the caller has closed its connection before the commit.
    const abortRequest = () => controller.abort("timed out");
    const timer = setTimeout(abortRequest, timeout);
    deadline?.then(abortRequest);
    /** @type {string | undefined} */
    const unitId = await Promise.race([
      resolveUnitId(batch),
      new Promise((resolve) => (controller.signal.onabort = () => resolve(""))),
    ]);

    /** @type {(record: boolean, signal?: AbortSignal) => Promise<{ decisions: Decision[], errors: { experiment: string, detail: string }[] }>} */
    const requestDecisions = async (record, signal) => {
      const force = Object.fromEntries([...forcedVariants].filter(([experiment]) => batch.has(experiment)));
      const body = { unit_id: unitId, context, experiments: [...batch.keys()], force, record, partial: true };
      const response = await transport.postJson("choose", body, signal);
      const result = await response.json();
      if (!response.ok) throw result.detail;
      return result;
    };
    /** @type {(experiment: string, decision?: Decision) => unknown} */
    const saveDecision = (experiment, decision) =>
      isStoredUnit(unitId) && storage.saveItem("last." + experiment, decision);

    for (const entry of batch.values()) entry.unitId = unitId;
    try {
      if (unitId) {
        const { decisions, errors } = await requestDecisions(!forcedVariants.size, controller.signal);
        for (const decision of decisions) {
          const { experiment, reason } = decision;
          const entry = /** @type {Entry} */ (batch.get(experiment));
          entry.isIneligible = reason === "ineligible";
          entry.isStale = reason === "degraded";
          entry.resolve((entry.isStale && loadDecision(experiment, unitId)) || decision);
          if (!entry.isStale) saveDecision(experiment, entry.isIneligible ? undefined : decision);
        }
        for (const { experiment, detail } of errors) {
          warn(detail);
          saveDecision(experiment);
          batch.get(experiment)?.resolve();
        }
        return;
      }
    } catch (error) {
      warn(error);
    } finally {
      clearTimeout(timer);
    }

    for (const [experiment, entry] of batch) {
      entry.failure = unitId === undefined ? "pending" : "fallback";
      entry.resolve(loadDecision(experiment, unitId));
    }
    const hasTimedOut = unitId && controller.signal.aborted;
    if (hasTimedOut) onTimeout(batch.keys());
    // If only the response was late, the decision stands. It is looked up and stored, so that the next view shows
    // it even on a slow network. Until then, later calls get the fallback without waiting for a hung service.
    if (hasTimedOut && isStoredUnit(unitId)) {
      const result = await requestDecisions(false).catch(warn);
      for (const decision of result?.decisions ?? [])
        if (decision.decision_id) saveDecision(decision.experiment, decision);
    }
    for (const entry of batch.values()) entry.isStale = true;
  }

  /**
   * Return the entry of `experiment`, and request it if needed. Calls in one task with one context share a request.
   * @param {string} experiment
   * @param {Context} attributes
   */
  function requestEntry(experiment, attributes) {
    const context = Object.fromEntries(
      Object.entries(attributes).map(([name, value]) => [name, encodeAttribute(value)]),
    );
    const contextKey = JSON.stringify(context);
    const cached = entries.get(experiment);
    if (cached && !cached.isStale && !(cached.isIneligible && cached.contextKey !== contextKey)) return cached;

    const entry = /** @type {Entry} */ ({ contextKey });
    entry.promise = new Promise((resolve) => (entry.resolve = resolve));
    let batch = batches.get(contextKey);
    if (!batch || batch.size >= MAX_BATCH_SIZE) {
      const newBatch = (batch = new Map());
      const isPrerendering = globalThis.document?.prerendering;
      const deadline = isPrerendering ? undefined : initialDeadline;
      const flushBatch = () => {
        batches.delete(contextKey);
        sendBatch(newBatch, context, deadline);
      };
      batches.set(contextKey, batch);
      // A prerendered page may never be shown, so its request waits until the page is activated.
      if (isPrerendering) document.addEventListener("prerenderingchange", flushBatch);
      else setTimeout(flushBatch);
    }
    batch.set(experiment, entry);
    entries.set(experiment, entry);
    return entry;
  }

  /** Forget the page's decisions, because the unit has changed. */
  function clearEntries() {
    entries.clear();
    batches.clear();
  }

  return { entriesByExperiment: entries, requestEntry, loadDecision, clearEntries };
}
