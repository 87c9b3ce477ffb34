// Evaluates flags with OpenFeature's provider for Node.js, and prints [errorCode, variant, value] for each.
import { OFREPProvider } from "@openfeature/ofrep-provider";
import { OpenFeature } from "@openfeature/server-sdk";

const { baseUrl, key, evaluations } = JSON.parse(process.argv[2]);
await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl, headers: [["X-API-Key", key]] }));
/** @type {Record<string, any>} Its methods are called by name. */
const client = OpenFeature.getClient();
const results = [];
for (const [type, flag, defaultValue, context] of evaluations) {
  const details = await client[`get${type}Details`](flag, defaultValue, { targetingKey: "visitor-42", ...context });
  results.push([details.errorCode, details.variant, details.value]);
}
console.log(JSON.stringify(results));
