// Calls the server client as a request describes, so that one set of tests covers Node.js and workerd.

import { Client, getVisitor } from "banditd/server";

/** @type {Map<string, any>} Like an application, the worker shares each client between requests. */
const clients = new Map();
/** @type {string[]} */
const warnings = [];

export default {
  /** @param {Request} request */
  async fetch(request) {
    if (request.method === "GET") return Response.json(getVisitor(request, { cookieDomain: "shop.example" }));
    const { options, method, parameters } = await request.json();
    try {
      const clientKey = JSON.stringify(options);
      const logger = { warn: (/** @type {string} */ message) => warnings.push(message) };
      if (!clients.has(clientKey)) clients.set(clientKey, new Client({ ...options, logger }));
      const result = await clients.get(clientKey)[method](...parameters);
      return Response.json({ result, warnings: warnings.splice(0) });
    } catch (/** @type {any} */ error) {
      return Response.json({ error: { ...error, name: error.name, message: error.message } });
    }
  },
};
