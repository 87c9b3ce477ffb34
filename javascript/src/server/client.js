// The client for back ends. It uses only web APIs, so it runs in Node.js and in edge runtimes.
// `types/server.d.ts` documents its methods.

import { buildFallback } from "../decision.js";
import { CircuitBreaker } from "./circuit_breaker.js";
import { deliverRequests } from "./delivery.js";
import { Endpoint } from "./endpoint.js";
import { ClientError, Refused } from "./errors.js";
import { signLinkToken } from "./link_token.js";

/** @import * as types from "../../types/server.js" */
/** @import { PendingRequest } from "./delivery.js" */
/** @typedef {Record<string, any>} JsonObject */

const DEFAULT_URL = "http://127.0.0.1:8000";
/** A batch of this size fits the service's body size limit, even with ids of the maximum length. */
const MAX_EVENTS_PER_REQUEST = 500;
/** A longer delay overflows `setTimeout`, which then fires at once. */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/** @type {(experiment: string, action: string) => string} */
const buildPath = (experiment, action) => `/experiments/${encodeURIComponent(experiment)}/${action}`;

/**
 * Convert option names to the API's snake case. An unknown one is sent too, so that the service names it.
 * A form submits an empty id if the page had none, so "" and undefined become null, which matches no decision.
 * @type {(options: object) => JsonObject}
 */
function buildBody(options) {
  /** @type {JsonObject} */
  const body = {};
  for (const [name, value] of Object.entries(options)) {
    const isMissingId = (name === "unitId" || name === "decisionId") && (value ?? "") === "";
    body[name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`)] = isMissingId ? null : value;
  }
  return body;
}

/** @type {(result: JsonObject) => types.Outcome} */
const parseOutcome = ({ status, detail = null, results = [] }) => ({
  status,
  detail,
  experiments: parseOutcomesByExperiment(results),
});

/** @type {(results: JsonObject[]) => Record<string, types.Outcome>} */
const parseOutcomesByExperiment = (results) =>
  Object.fromEntries(results.map((result) => [result.experiment, parseOutcome(result)]));

/** @type {(response: JsonObject) => string[]} A batch nests the results of each experiment in those of its event. */
const listRejectionDetails = ({ results = [] }) =>
  results.flatMap((/** @type {JsonObject} */ result) =>
    result.status === "rejected" ? result.detail : listRejectionDetails(result),
  );

/** @implements {types.Client} */
export class Client {
  #key;
  #endpoint;
  #timeout;
  #retryTimeout;
  #logger;
  #circuitBreaker = new CircuitBreaker();

  /** @param {types.ClientOptions} options */
  constructor({ url, key, timeout = 500, retryTimeout = 10_000, logger = console } = {}) {
    for (const [name, value] of Object.entries({ timeout, retryTimeout })) {
      if (!(typeof value === "number" && value >= 1 && value <= MAX_TIMEOUT_MS)) {
        throw new RangeError(`${name} must be a number of milliseconds from 1 to ${MAX_TIMEOUT_MS}, got ${value}`);
      }
    }
    const environment = globalThis.process?.env ?? {};
    this.#key = (key || environment.BANDITD_KEY || "").trim();
    this.#endpoint = new Endpoint(url || environment.BANDITD_URL || DEFAULT_URL, this.#key);
    this.#timeout = timeout;
    this.#retryTimeout = retryTimeout;
    this.#logger = logger;
  }

  /** @type {types.Client["choose"]} */
  async choose(experiment, unitId, { fallback, force, ...options } = {}) {
    const forcedVariant = typeof force === "string" ? force : new Map(Object.entries(force ?? {})).get(experiment);
    const body = { ...buildBody(options), unit_id: unitId, force: forcedVariant };
    const decision = await this.#requestDecisions(buildPath(experiment, "choose"), body, fallback != null);
    return /** @type {any} */ (decision ?? buildFallback(experiment, fallback ?? null));
  }

  /** @type {types.Client["chooseMany"]} */
  async chooseMany(experiments, unitId, { force, ...options } = {}) {
    if (typeof experiments !== "object") {
      throw new TypeError(
        `experiments must be an array or an object, not a ${typeof experiments}; for one experiment, call choose`,
      );
    }
    const hasFallbacks = !Array.isArray(experiments);
    /** @type {Map<string, string | null>} */
    const fallbacks = new Map(
      Array.isArray(experiments) ? experiments.map((id) => [id, null]) : Object.entries(experiments),
    );
    if (!fallbacks.size) return /** @type {any} */ ({});
    const body = {
      ...buildBody(options),
      unit_id: unitId,
      experiments: [...fallbacks.keys()],
      force: Object.fromEntries(Object.entries(force ?? {}).filter(([id]) => fallbacks.has(id))),
      partial: hasFallbacks,
    };
    const { decisions = [], errors = [] } = (await this.#requestDecisions("/choose", body, hasFallbacks)) ?? {};
    for (const { detail } of errors) this.#logger.warn(`banditd: serving the fallback: ${detail}`);
    const fallbackDecisions = [...fallbacks].map(([id, variant]) => buildFallback(id, variant));
    return Object.fromEntries([...fallbackDecisions, ...decisions].map((decision) => [decision.experiment, decision]));
  }

  /** @type {types.Client["reward"]} */
  async reward(experiment, options) {
    return this.#deliverEvent(buildPath(experiment, "reward"), options);
  }

  /** @type {types.Client["rewardUnit"]} */
  async rewardUnit(unitId, options) {
    const [{ results }] = await this.#deliverRequests([["/rewards", buildBody({ ...options, unitId })]]);
    return parseOutcomesByExperiment(results);
  }

  /** @type {types.Client["rewardBatch"]} */
  async rewardBatch(events) {
    return (await this.#deliverBatch("/rewards/batch", "events", events)).map(parseOutcome);
  }

  /** @type {types.Client["refund"]} */
  async refund(eventId, options) {
    return this.#deliverEvent("/refunds", { ...options, eventId });
  }

  /** @type {types.Client["prefer"]} */
  async prefer(experiment, ranking, options) {
    return this.#deliverEvent(buildPath(experiment, "preferences"), { ...options, ranking });
  }

  /** @type {types.Client["link"]} */
  async link(unitId, alias) {
    try {
      const [{ status }] = await this.#deliverRequests([["/units/link", { unit_id: unitId, alias }]]);
      return status;
    } catch (error) {
      // A shared computer is ordinary, and must not fail the sign-in.
      if (!(error instanceof Refused && error.status === 409)) throw error;
      this.#logger.warn(`banditd: not linked: ${error.detail}`);
      return "conflict";
    }
  }

  /** @type {types.Client["importDecisions"]} */
  async importDecisions(decisions) {
    const results = await this.#deliverBatch("/decisions/batch", "decisions", decisions);
    return results.map(({ status, detail = null }) => ({ status, detail }));
  }

  /** @type {types.Client["createLinkToken"]} */
  async createLinkToken(unitId, { expiresIn = 3600 } = {}) {
    return signLinkToken(this.#key, String(unitId), expiresIn);
  }

  /** @type {types.Client["resend"]} */
  async resend(pending) {
    await this.#deliverRequests(JSON.parse(pending));
  }

  /** @type {types.Client["stats"]} */
  async stats(experiment, { run } = {}) {
    const path = buildPath(experiment, "stats") + (run == null ? "" : `?run=${encodeURIComponent(run)}`);
    return /** @type {any} */ (this.#endpoint.sendRequest(path, undefined, this.#retryTimeout));
  }

  /**
   * Return the response's JSON, or undefined if the caller must serve its fallback. A page is waiting, so there
   * is no retry.
   * @type {(path: string, body: object, hasFallback: boolean) => Promise<JsonObject | undefined>}
   */
  async #requestDecisions(path, body, hasFallback) {
    if (hasFallback && this.#circuitBreaker.isOpen()) return undefined;
    try {
      return await this.#circuitBreaker.trackRequest(this.#endpoint.sendRequest(path, body, this.#timeout));
    } catch (error) {
      if (!(hasFallback && error instanceof ClientError)) throw error;
      this.#logger.warn(`banditd: serving the fallback: ${error.message}`);
    }
  }

  /** @type {(path: string, options: object) => Promise<types.Outcome>} */
  async #deliverEvent(path, options) {
    if (typeof options !== "object") {
      throw new TypeError(`options must be an object such as { unitId }, not a ${typeof options}`);
    }
    const [response] = await this.#deliverRequests([[path, buildBody(options)]]);
    return parseOutcome(response);
  }

  /** @type {(path: string, field: string, items: Iterable<object>) => Promise<JsonObject[]>} */
  async #deliverBatch(path, field, items) {
    const bodies = Array.from(items, (item) => buildBody({ ...item }));
    /** @type {PendingRequest[]} */
    const requests = [];
    for (let start = 0; start < bodies.length; start += MAX_EVENTS_PER_REQUEST) {
      requests.push([path, { [field]: bodies.slice(start, start + MAX_EVENTS_PER_REQUEST) }]);
    }
    return (await this.#deliverRequests(requests)).flatMap((response) => response.results);
  }

  /** @param {PendingRequest[]} requests */
  async #deliverRequests(requests) {
    const responses = await deliverRequests(this.#endpoint, requests, this.#retryTimeout);
    // A rejected event indicates a bug in the caller, and few callers inspect the result, so it is logged.
    const details = responses.flatMap(listRejectionDetails);
    if (details.length) this.#logger.warn(`banditd: ${details.length} rejected; first cause: ${details[0]}`);
    return responses;
  }
}
