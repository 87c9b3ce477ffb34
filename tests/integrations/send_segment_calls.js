// Sends calls with Segment's library for Node.js, and prints the status of each HTTP response.
import { Analytics } from "@segment/analytics-node";

const { host, writeKey, calls } = JSON.parse(process.argv[2]);
const analytics = new Analytics({ host, writeKey });
/** @type {number[]} */
const statuses = [];
analytics.on("http_response", ({ status }) => statuses.push(status));
for (const [method, fields] of calls) Reflect.get(analytics, method).call(analytics, fields);
await analytics.closeAndFlush({ timeout: 60_000 });
console.log(JSON.stringify(statuses));
