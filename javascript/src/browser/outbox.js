// Conversions stay in storage until the service acknowledges them, so that the next page can resend them.

const ITEM_PREFIX = "click.";
/** The service dates a browser's conversion by its arrival, so an older one is discarded. */
const MAX_AGE_MS = 86_400_000;

/**
 * @param {import("./storage.js").ConsentStorage} storage
 * @param {import("./transport.js").Transport} transport
 */
export function createOutbox(storage, transport) {
  /** @type {(name: string, path: string, body: object) => Promise<void>} */
  async function deliverItem(name, path, body) {
    if (await transport.deliverRequest(path, body)) storage.saveItem(name);
  }

  return {
    /** @type {(experiment: string, unitId: string, goal: string | undefined, isStorable: boolean) => void} */
    sendConversion(experiment, unitId, goal, isStorable) {
      const name = ITEM_PREFIX + [experiment, goal];
      const path = `experiments/${encodeURIComponent(experiment)}/reward`;
      const body = { unit_id: unitId, goal };
      if (isStorable) storage.saveItem(name, [path, body, Date.now()]);
      deliverItem(name, path, body);
    },

    /** Resend what earlier pages left. The service counts a repeated conversion once. */
    resendConversions() {
      for (const name of storage.consent === true ? storage.listNames() : []) {
        if (!name.startsWith(ITEM_PREFIX)) continue;
        const item = storage.loadItem(name);
        if (Date.now() - item?.[2] < MAX_AGE_MS) deliverItem(name, item[0], item[1]);
        else storage.saveItem(name);
      }
    },
  };
}
