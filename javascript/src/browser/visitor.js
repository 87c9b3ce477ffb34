// The generated id of an anonymous visitor, in localStorage and, where the site asks for it, in a cookie.

import { formatVisitorCookie, generateVisitorId, parseVisitorCookie } from "../visitor_id.js";
import { tryAccess } from "./storage.js";

/** @typedef {ReturnType<typeof createVisitor>} Visitor */

export const readCookie = () => tryAccess(() => parseVisitorCookie(document.cookie));

/**
 * @param {import("./storage.js").ConsentStorage} storage
 * @param {string | undefined} cookieDomain
 * @param {string | undefined} newId The id for a new visitor, if the page has already been given one.
 */
export function createVisitor(storage, cookieDomain, newId) {
  /** @type {string | undefined} */
  let visitorId;
  /** @returns {string | undefined} */
  const loadId = () => (storage.consent && (readCookie() || storage.loadItem("unit"))) || undefined;

  const saveId = () => {
    if (!visitorId || storage.consent !== true) return;
    // The other items belong to the id that is replaced.
    if (storage.loadItem("unit") !== visitorId) storage.clearArea();
    storage.saveItem("unit", visitorId);
    // Safari limits a cookie that a script has written to 7 days, so one from the server is never rewritten.
    if (cookieDomain && readCookie() !== visitorId) {
      tryAccess(() => (document.cookie = formatVisitorCookie(/** @type {string} */ (visitorId), cookieDomain)));
    }
  };

  const visitor = {
    loadId,

    /** Return the id, or undefined if there is none yet. */
    findId: () => visitorId ?? loadId(),

    /** Return the id, which is generated on first use. */
    getId() {
      if (!visitorId) {
        visitorId = loadId() ?? (newId ??= generateVisitorId());
        saveId();
      }
      return visitorId;
    },

    /** Return whether the id was generated on this page. */
    isNew: () => visitorId === newId,

    /** Store the id after consent is granted, or adopt the stored one. Return whether the id has changed. */
    syncId() {
      const previousId = visitorId;
      visitorId &&= loadId() ?? visitorId;
      saveId();
      return visitorId !== previousId;
    },

    /** Delete everything that is stored. The id stays in memory. */
    eraseStorage() {
      storage.clearArea();
      // The server may have set the cookie on any parent domain. The last, empty domain is the host's own cookie.
      tryAccess(() => {
        const labels = location.hostname.split(".");
        for (let index = 0; index <= labels.length; index++) {
          document.cookie = formatVisitorCookie("", labels.slice(index).join("."));
        }
      });
    },

    /** Make the visitor a new one. */
    resetId() {
      visitor.eraseStorage();
      visitorId = newId = undefined;
    },
  };
  return visitor;
}
