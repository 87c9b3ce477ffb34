// One HTTP request to the service, with its response converted to JSON or to an error.

import { Refused, Unreachable } from "./errors.js";

const RETRYABLE_CLIENT_ERROR_STATUSES = [408, 425, 429];
/** The Date header has a resolution of one second, and the response takes time to arrive. */
const MAX_IGNORED_CLOCK_SKEW_MS = 5000;

/**
 * Encode a request body. `JSON.stringify` alone turns NaN into null, which the service counts as a conversion,
 * and an invalid Date into null, which it reads as now. As strings, both are rejected with the field's name.
 * @param {unknown} body
 */
export const encodeJson = (body) =>
  JSON.stringify(body, function (name, value) {
    const isInvalidDate = value === null && this[name] instanceof Date;
    const isNonFinite = typeof value === "number" && !Number.isFinite(value);
    return isInvalidDate || isNonFinite || typeof value === "bigint" ? String(this[name]) : value;
  });

/** @type {(text: string) => Record<string, any> | undefined} */
function parseJsonObject(text) {
  try {
    const value = JSON.parse(text);
    return value?.constructor === Object ? value : undefined;
  } catch {
    return undefined;
  }
}

export class Endpoint {
  #headers;
  /** The milliseconds by which the service's clock, which decides reward windows, is ahead of the local one. */
  clockSkewMs = 0;

  /**
   * An error message contains neither argument, because both can contain a secret.
   * @param {string} url
   * @param {string} key
   */
  constructor(url, key) {
    this.url = url.trim().replace(/\/+$/, "");
    const parts = URL.parse(this.url);
    if (!parts || !/^https?:$/.test(parts.protocol)) {
      throw new TypeError("url must start with http:// or https:// and a host, as in https://banditd.example");
    }
    if (parts.search || parts.hash || parts.username || parts.password) {
      throw new TypeError("url must not contain a query string, a user name or a password");
    }
    if (!key) throw new TypeError("key is missing: pass a server key or set BANDITD_KEY");
    if (!/^[ -~]+$/.test(key)) throw new TypeError("key must contain only printable ASCII characters");
    this.#headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  }

  /**
   * Send one POST request, or a GET request if `body` is undefined, and return the JSON of its response.
   * @param {string} path Percent-encoded, with a leading slash.
   * @param {object | undefined} body
   * @param {number} timeoutMs It covers the DNS lookup, the connection and the whole response.
   */
  async sendRequest(path, body, timeoutMs) {
    const request = { method: body ? "POST" : "GET", headers: this.#headers, body: encodeJson(body) };
    const controller = new AbortController();
    const timer = setTimeout(
      () => controller.abort(new Error(`timed out after ${Math.round(timeoutMs)} ms`)),
      timeoutMs,
    );
    let response, text;
    try {
      // A followed redirect could turn the POST into a GET, whose success would hide that the event was lost.
      response = await fetch(this.url + path, {
        ...request,
        redirect: "manual",
        cache: "no-store",
        signal: controller.signal,
      });
      text = await response.text();
    } catch (/** @type {any} */ error) {
      const cause = error.cause?.message || error.cause?.code || error.message;
      throw new Unreachable(`cannot reach banditd at ${this.url}: ${cause}`, { cause: error });
    } finally {
      clearTimeout(timer);
    }
    const result = parseJsonObject(text);
    if (!response.ok || !result) throw this.#buildResponseError(response, result?.detail);
    const skewMs = Date.parse(response.headers.get("date") ?? "") - Date.now();
    this.clockSkewMs = Math.abs(skewMs) > MAX_IGNORED_CLOCK_SKEW_MS ? skewMs : 0;
    return result;
  }

  /**
   * Only a 4xx response with banditd's problem details is `Refused`. Any other may come from a proxy, such as
   * a 404 during a deployment, so a retry may succeed.
   * @param {Response} response
   * @param {string | undefined} detail
   */
  #buildResponseError({ status, headers }, detail) {
    if (detail && status < 500 && !RETRYABLE_CLIENT_ERROR_STATUSES.includes(status)) return new Refused(detail, status);
    const location = headers.get("location");
    const description = location ? `a redirect to ${location}` : "a body that is not a banditd response";
    const retryAfter = 1000 * Number(headers.get("retry-after")) || 0;
    return new Unreachable(detail ?? `${this.url} returned status ${status} with ${description}`, {
      status,
      retryAfter,
    });
  }
}
