// The format of a generated visitor id, and the cookie that shares it between hosts and with the server.

const COOKIE_NAME = "banditd_unit";
/** 400 days, the longest lifetime that browsers accept. */
const COOKIE_MAX_AGE_SECONDS = 34_560_000;
/** The service lets a browser key link an id with this suffix to any unit, as no account's id has it. */
const GENERATED_ID_SUFFIX = "ba4d17d0";

/** Return 32 hexadecimal digits, of which 24 are random. */
export const generateVisitorId = () =>
  crypto.getRandomValues(new Uint8Array(24)).reduce((id, byte) => (byte & 15).toString(16) + id, GENERATED_ID_SUFFIX);

/** @param {string} cookies A Cookie header, or `document.cookie`. */
export const parseVisitorCookie = (cookies) => /(?:^|; *)banditd_unit=([\w-]{1,256})(?:;|$)/.exec(cookies)?.[1];

/**
 * Return a Set-Cookie value. An empty `visitorId` deletes the cookie.
 * @param {string} visitorId
 * @param {string} [domain] Without it, the cookie is sent to the current host only.
 */
export const formatVisitorCookie = (visitorId, domain) =>
  `${COOKIE_NAME}=${visitorId}; Path=/; SameSite=Lax; Max-Age=${visitorId ? COOKIE_MAX_AGE_SECONDS : 0}` +
  (domain ? `; Domain=${domain}` : "");
