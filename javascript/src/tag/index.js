// The script: creates `window.banditd` from the attributes of its own tag, or completes the loader's stub.

import { createClient } from "../browser/client.js";
import { warn } from "../browser/transport.js";
import { renderElements } from "./elements.js";

/** @typedef {DOMStringMap & { key: string }} Settings */

const stub = /** @type {import("./loader.js").Stub | undefined} */ (window.banditd);
const loader = stub?.loader;
const script = /** @type {HTMLScriptElement} */ (document.currentScript);
const settings = /** @type {Settings} */ (loader?.settings ?? script.dataset);

const client = createClient(
  { ...settings, timeout: Number(settings.timeout) || undefined, context: {} },
  loader?.scriptUrl ?? script.src,
  loader,
);
try {
  client.context = { ...JSON.parse(settings.context || "{}"), ...(loader && stub.context) };
} catch (error) {
  warn("data-context:", error);
}

// The page may hold a reference to the stub, so that object becomes the client.
window.banditd = loader ? Object.defineProperties(stub, Object.getOwnPropertyDescriptors(client)) : client;
for (const replayCall of loader?.calls ?? []) replayCall();
renderElements(client, loader && !loader.deadline);
loader?.revealElements();
