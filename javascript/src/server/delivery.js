// Retries of rewards, refunds, rankings, links and imports. They are safe, because the service deduplicates each of these.

import { encodeJson } from "./endpoint.js";
import { Undelivered, Unreachable } from "./errors.js";

/** @import { Endpoint } from "./endpoint.js" */
/**
 * @typedef {[path: string, body: Record<string, any>]} PendingRequest
 * `Undelivered.pending` is a JSON list of these, as in the Python client, so that either client can resend it.
 */

const INITIAL_BACKOFF_MS = 50;
const MAX_BACKOFF_MS = 2000;
/** Longer than the service needs to time out on its database and write the reward to the journal. */
const ATTEMPT_TIMEOUT_MS = 4000;
const REWARD_PATH_PATTERN = /\/(reward|rewards|rewards\/batch)$/;

/**
 * Return `request` with the time `calledAt` as the default `occurred_at` of its rewards. A retry needs it, or
 * the delay could move a reward out of its window. The first attempt omits it, and is dated by its arrival.
 * @type {(endpoint: Endpoint, request: PendingRequest, calledAt: number) => PendingRequest}
 */
function addOccurredAt(endpoint, [path, body], calledAt) {
  if (!REWARD_PATH_PATTERN.test(path)) return [path, body];
  const occurredAt = new Date(calledAt + endpoint.clockSkewMs).toISOString();
  const addTimestamp = (/** @type {Record<string, any>} */ event) => ({
    ...event,
    occurred_at: event.occurred_at ?? occurredAt,
  });
  return [path, body.events ? { events: body.events.map(addTimestamp) } : addTimestamp(body)];
}

/** @type {(endpoint: Endpoint, request: PendingRequest, calledAt: number, timeoutMs: number) => Promise<Record<string, any>>} */
async function sendWithRetries(endpoint, request, calledAt, timeoutMs) {
  const deadline = performance.now() + timeoutMs;
  let [path, body] = request;
  for (let backoffMs = INITIAL_BACKOFF_MS; ; backoffMs = Math.min(2 * backoffMs, MAX_BACKOFF_MS)) {
    const remainingMs = Math.max(deadline - performance.now(), INITIAL_BACKOFF_MS);
    try {
      return await endpoint.sendRequest(path, body, Math.min(remainingMs, ATTEMPT_TIMEOUT_MS));
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
      const delayMs = Math.max(error.retryAfter, backoffMs * (0.5 + Math.random() / 2));
      if (performance.now() + delayMs >= deadline) throw error;
      await new Promise((resolve) => setTimeout(resolve, delayMs));
    }
    [path, body] = addOccurredAt(endpoint, request, calledAt);
  }
}

/**
 * Send `requests` in order, and return the JSON of their responses. If one is not acknowledged within
 * `timeoutMs`, throw `Undelivered` with it and all later ones.
 * @param {Endpoint} endpoint
 * @param {PendingRequest[]} requests
 * @param {number} timeoutMs
 */
export async function deliverRequests(endpoint, requests, timeoutMs) {
  const calledAt = Date.now();
  const responses = [];
  for (const [index, request] of requests.entries()) {
    try {
      responses.push(await sendWithRetries(endpoint, request, calledAt, timeoutMs));
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
      throw new Undelivered(
        error,
        encodeJson(requests.slice(index).map((unsent) => addOccurredAt(endpoint, unsent, calledAt))),
      );
    }
  }
  return responses;
}
