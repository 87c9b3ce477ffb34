// Serves `worker.js` in Node.js, on the port that is the first argument.

import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { getVisitor } from "banditd/server";
import worker from "./worker.js";

createServer(async (request, response) => {
  if (request.method === "GET")
    return response.end(JSON.stringify(getVisitor(request, { cookieDomain: "shop.example" })));
  const result = await worker.fetch(new Request("http://127.0.0.1/", { method: "POST", body: await text(request) }));
  response.end(await result.text());
}).listen(Number(process.argv[2]), "127.0.0.1");
