// Identifies the visitor of an incoming request in the same way as the browser client.

import { applyPreviewQuery } from "../preview_query.js";
import { formatVisitorCookie, generateVisitorId, parseVisitorCookie } from "../visitor_id.js";

/** @type {typeof import("../../types/server.js").getVisitor} */
export function getVisitor({ url = "", headers }, { cookieDomain } = {}) {
  /** @type {(name: string) => string} `headers` is a Headers object, or the plain object of node:http. */
  const getHeader = (name) =>
    String((typeof headers.get === "function" ? headers.get(name) : Reflect.get(headers, name)) ?? "");

  /** @type {Map<string, string>} */
  const forcedVariants = new Map();
  const referrer = URL.parse(getHeader("referer"));
  if (referrer?.host === (getHeader("x-forwarded-host") || getHeader("host")))
    applyPreviewQuery(forcedVariants, referrer.href);
  applyPreviewQuery(forcedVariants, url);

  const visitorId = parseVisitorCookie(getHeader("cookie")) ?? generateVisitorId();
  const isPreview = forcedVariants.size > 0;
  return {
    // A tester's id is never enrolled, so that a test purchase is not counted.
    unitId: isPreview ? `qa-${generateVisitorId()}` : visitorId,
    cookie: formatVisitorCookie(visitorId, cookieDomain),
    options: {
      userAgent: getHeader("user-agent") || undefined,
      force: Object.fromEntries(forcedVariants),
      record: !isPreview,
    },
  };
}
