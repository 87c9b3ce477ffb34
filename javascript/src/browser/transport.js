// Requests to the service, and their retries.

/** @typedef {ReturnType<typeof createTransport>} Transport */

const ATTEMPT_TIMEOUT_MS = 10_000;
const MAX_ATTEMPTS = 12;
const INITIAL_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 10_000;

/** @param {unknown[]} messages */
export const warn = (...messages) => console.warn("banditd:", ...messages);

/**
 * @param {string} key
 * @param {string | undefined} url The service's URL, which may be relative to the page.
 * @param {string} scriptUrl Without `url`, the service is where this script was loaded from.
 */
export function createTransport(key, url, scriptUrl) {
  /**
   * With the key in the URL and a text/plain body, the request needs no CORS preflight. `keepalive` lets it
   * outlive the page. Unlike a beacon, it has a readable response, and content blockers do not drop it as a ping.
   * @param {string} path
   * @param {object} body
   * @param {AbortSignal} [signal] Without it, the request has `keepalive` and ATTEMPT_TIMEOUT_MS.
   */
  const postJson = async (path, body, signal) =>
    fetch(
      new URL(
        `${path}?key=${encodeURIComponent(key)}`,
        url ? new URL(url.replace(/\/*$/, "/"), globalThis.location?.href) : scriptUrl,
      ),
      {
        method: "POST",
        body: JSON.stringify(body),
        keepalive: !signal,
        signal: signal ?? AbortSignal.timeout(ATTEMPT_TIMEOUT_MS),
      },
    );

  /**
   * Send an idempotent request until the service accepts or rejects it. Return the HTTP status, or undefined
   * after MAX_ATTEMPTS.
   * @param {string} path
   * @param {object} body
   * @param {() => void} [onRetry] Called after each failed attempt.
   */
  async function deliverRequest(path, body, onRetry) {
    for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
      let delayMs = INITIAL_BACKOFF_MS * 2 ** attempt * (1 + Math.random());
      try {
        const response = await postJson(path, body);
        const { status } = response;
        delayMs = Math.max(delayMs, 1000 * Number(response.headers.get("retry-after")) || 0);
        // A proxy's error page is not JSON, so it is retried.
        const { detail } = await response.json();
        if (status > 299) warn(detail);
        if (status < 500 && status !== 429) return status;
      } catch (error) {
        warn(error);
      }
      onRetry?.();
      // In Node.js, a pending retry must not keep the process alive.
      await new Promise((resolve) => setTimeout(resolve, Math.min(delayMs, MAX_BACKOFF_MS)).unref?.());
    }
  }

  return { postJson, deliverRequest };
}
