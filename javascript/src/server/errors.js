// The errors of the server client. `types/server.d.ts` documents them.

export class ClientError extends Error {
  name = "ClientError";
}

export class Refused extends ClientError {
  name = "Refused";

  /**
   * @param {string} detail
   * @param {number} status
   */
  constructor(detail, status) {
    super(detail);
    this.detail = detail;
    this.status = status;
  }
}

export class Unreachable extends ClientError {
  name = "Unreachable";

  /**
   * @param {string} message
   * @param {{ status?: number, retryAfter?: number, cause?: unknown }} details `retryAfter` is in milliseconds.
   */
  constructor(message, { status, retryAfter = 0, ...errorOptions } = {}) {
    super(message, errorOptions);
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

export class Undelivered extends Unreachable {
  name = "Undelivered";

  /**
   * @param {Unreachable} cause The failure of the last attempt.
   * @param {string} pending
   */
  constructor(cause, pending) {
    const { status, retryAfter } = cause;
    super(`${cause.message}; store this error's \`pending\` and pass it to \`resend\` later`, {
      status,
      retryAfter,
      cause,
    });
    this.pending = pending;
  }
}
