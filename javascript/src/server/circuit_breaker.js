import { Unreachable } from "./errors.js";

const FAILURE_THRESHOLD = 3;
const COOLDOWN_MS = 2000;

/** Lets callers serve their fallback at once during an outage, in place of waiting for each timeout. */
export class CircuitBreaker {
  #consecutiveFailures = 0;
  #cooldownStartedAt = 0;

  /** During an outage, return false once per cooldown, so that only one call probes the service. */
  isOpen() {
    if (this.#consecutiveFailures < FAILURE_THRESHOLD) return false;
    if (performance.now() < this.#cooldownStartedAt + COOLDOWN_MS) return true;
    this.#cooldownStartedAt = performance.now();
    return false;
  }

  /**
   * Return the result of `request`, and record whether the service was reachable.
   * @template Result
   * @param {Promise<Result>} request
   */
  async trackRequest(request) {
    try {
      const result = await request;
      this.#consecutiveFailures = 0;
      return result;
    } catch (error) {
      if (error instanceof Unreachable) {
        this.#consecutiveFailures += 1;
        this.#cooldownStartedAt = performance.now();
      }
      throw error;
    }
  }
}
