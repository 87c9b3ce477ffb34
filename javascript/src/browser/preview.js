// Preview mode, in which a tester sees forced variants and is never counted.

import { applyPreviewQuery, PREVIEW_PREFIX } from "../preview_query.js";

const MARKER_ID = "banditd-preview";
const MARKER_STYLE =
  "position:fixed;inset:auto auto 8px 8px;z-index:2147483647;padding:8px;background:#fd4;color:#000;font:14px system-ui";

/**
 * Add each of `variants` to the query of `url`, unless that names the experiment already, and return `url`.
 * @type {<Url extends URL | HTMLAnchorElement>(url: Url, variants: Iterable<string[]>) => Url}
 */
function addPreviewQuery(url, variants) {
  for (const [experiment, variant] of variants) {
    const name = PREVIEW_PREFIX + experiment;
    if (!new URLSearchParams(url.search).has(name))
      url.search += (url.search && "&") + new URLSearchParams({ [name]: variant });
  }
  return url;
}

/**
 * Show a link that names the forced variants and ends the preview.
 * @param {Map<string, string>} forcedVariants
 */
function showMarker(forcedVariants) {
  if (document.getElementById(MARKER_ID)) return;
  const marker = document.createElement("a");
  const exitUrl = new URL(location.href);
  for (const experiment of forcedVariants.keys()) exitUrl.searchParams.set(PREVIEW_PREFIX + experiment, "");
  marker.id = MARKER_ID;
  marker.href = exitUrl.href;
  // The referrer would restart the preview once a single-page app has changed its URL.
  marker.rel = "noreferrer";
  marker.style.cssText = MARKER_STYLE;
  marker.textContent = `End preview (${[...forcedVariants].map((entry) => entry.join(": ")).join(", ")})`;
  document.documentElement.append(marker);
}

/**
 * Update `forcedVariants` from the referrer, sessionStorage and the page's URL, of which the last wins, and
 * start the preview if there are any.
 *
 * A new tab, or a page without consent, has no sessionStorage. So the variants are also written into the site's
 * links, and into the page's own URL, which is the referrer of a form or a scripted navigation.
 * @param {Map<string, string>} forcedVariants By experiment id.
 * @param {import("./storage.js").ConsentStorage} storage
 * @param {string} [cookieDomain] Links to its subdomains belong to the site too.
 */
export function syncPreview(forcedVariants, storage, cookieDomain) {
  const wasActive = forcedVariants.size;
  if (document.referrer.startsWith(`${location.origin}/`)) applyPreviewQuery(forcedVariants, document.referrer);
  for (const [experiment, variant] of storage.loadItem("forced", "sessionStorage") || [])
    forcedVariants.set(experiment, variant);
  applyPreviewQuery(forcedVariants, location.href);
  if (storage.consent) storage.saveItem("forced", forcedVariants.size && [...forcedVariants], "sessionStorage");
  if (wasActive || !forcedVariants.size) return;

  const siteSuffix = `.${cookieDomain ?? location.hostname}`.replace("..", ".");
  const updatePage = () => {
    const { href } = addPreviewQuery(new URL(location.href), forcedVariants);
    if (href !== location.href) history.replaceState(history.state, "", href);
    for (const link of document.links) {
      if (`.${link.hostname}`.endsWith(siteSuffix) && link.getAttribute("href")?.[0] !== "#") {
        addPreviewQuery(/** @type {HTMLAnchorElement} */ (link), forcedVariants);
      }
    }
    showMarker(forcedVariants);
  };
  new MutationObserver(updatePage).observe(document, { childList: true, subtree: true });
  updatePage();
}
