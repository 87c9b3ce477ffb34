// Times each call of the server client. `javascript.py` runs it, and reads one JSON row per line.

import { Client, getVisitor } from "../javascript/src/server/index.js";

const MIN_DURATION_MS = 300;
const MIN_REPEATS = 3;

const client = new Client({ timeout: 60_000, retryTimeout: 60_000 });
let idCount = 0;
const generateId = () => `node-${idCount++}`;

/** @type {<Item>(length: number, buildItem: (index: number) => Item) => Item[]} */
const buildList = (length, buildItem) => Array.from({ length }, (_, index) => buildItem(index));

/** @type {(name: string, size: number, call: () => unknown) => Promise<void>} */
async function measureCall(name, size, call) {
  await call();
  const durations = [];
  const [startedAt, initialUsage] = [performance.now(), process.cpuUsage()];
  while (durations.length < MIN_REPEATS || performance.now() - startedAt < MIN_DURATION_MS) {
    const calledAt = performance.now();
    await call();
    durations.push(performance.now() - calledAt);
  }
  const { user, system } = process.cpuUsage(initialUsage);
  const medianMs = durations.toSorted((left, right) => left - right)[durations.length >> 1];
  console.log(JSON.stringify([name, size, medianMs, (user + system) / 1000 / durations.length]));
}

const buildOrder = () => ({ value: 20, eventId: generateId() });
await client.choose("orders", "buyer");
await client.rewardUnit("buyer", { value: 20, eventId: "refunded" });

await measureCall("choose", 1, () => client.choose("orders", generateId()));
for (const size of [3, 100]) {
  const experiments = buildList(size, (index) => `page-${index}`);
  await measureCall("chooseMany", size, () => client.chooseMany(experiments, generateId()));
}
await measureCall("reward", 1, () => client.reward("orders", { unitId: "buyer", ...buildOrder() }));
await measureCall("rewardUnit", 1, () => client.rewardUnit("buyer", buildOrder()));
await measureCall("refund", 1, () => client.refund("refunded", { refundedTotal: idCount++ / 1e6 }));
await measureCall("prefer", 1, () => client.prefer("ranked", ["orange", "blue"], { eventId: generateId() }));
await measureCall("stats", 1, () => client.stats("orders"));
for (const size of [100, 10_000]) {
  const buildEvent = () => ({ experiment: "orders", unitId: "buyer", ...buildOrder() });
  const buildAssignment = () => ({ experiment: "orders", unitId: generateId(), variant: "blue" });
  await measureCall("rewardBatch", size, () => client.rewardBatch(buildList(size, buildEvent)));
  await measureCall("importDecisions", size, () => client.importDecisions(buildList(size, buildAssignment)));
}
await measureCall("link", 1, () => client.link(generateId(), generateId()));
await measureCall("createLinkToken", 1, () => client.createLinkToken("buyer"));
await measureCall("getVisitor", 1, () => getVisitor({ url: "/", headers: { cookie: "banditd_unit=abc" } }));
