// Browser storage, read and written only as far as the visitor's consent allows.

/** @typedef {boolean | "pending"} Consent */
/** @typedef {"localStorage" | "sessionStorage"} StorageArea */
/** @typedef {ReturnType<typeof createStorage>} ConsentStorage */

const KEY_PREFIX = "banditd.";

/**
 * Templates and consent tools print false and unknown values in many ways, so only an explicit value is consent.
 * @type {(value: unknown) => Consent}
 */
export const parseConsent = (value) => (value === "pending" ? value : /^(true|yes|1)$/i.test(`${value}`));

/**
 * Return the result of `callback`, or undefined if it throws, as any access to blocked storage does.
 * @type {<Result>(callback: () => Result) => Result | undefined}
 */
export function tryAccess(callback) {
  try {
    return callback();
  } catch {
    return undefined;
  }
}

/**
 * With "pending", items are read and not written: a withdrawal erases them, so they imply an earlier consent.
 * Outside a browser there is no `window`, so nothing is stored.
 * @param {Consent} consent
 */
export function createStorage(consent) {
  /** @type {(area?: StorageArea) => string[]} */
  const listNames = (area = "localStorage") =>
    (tryAccess(() => Object.keys(window[area])) ?? [])
      .filter((key) => key.startsWith(KEY_PREFIX))
      .map((key) => key.slice(KEY_PREFIX.length));

  const storage = {
    consent: consent,
    listNames,

    /** @type {(name: string, area?: StorageArea) => any} */
    loadItem(name, area = "localStorage") {
      return storage.consent && tryAccess(() => JSON.parse(window[area][KEY_PREFIX + name]));
    },

    /** @type {(name: string, value?: unknown, area?: StorageArea) => void} A falsy `value` removes the item. */
    saveItem(name, value, area = "localStorage") {
      if (value && storage.consent !== true) return;
      tryAccess(() => window[area][value ? "setItem" : "removeItem"](KEY_PREFIX + name, JSON.stringify(value)));
    },

    /** @type {(area?: StorageArea) => void} */
    clearArea(area) {
      for (const name of listNames(area)) storage.saveItem(name, null, area);
    },
  };
  return storage;
}
