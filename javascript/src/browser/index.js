import { createClient } from "./client.js";

/** @type {typeof import("../../types/browser.js").connect} */
export const connect = (options) => createClient(options, import.meta.url);
