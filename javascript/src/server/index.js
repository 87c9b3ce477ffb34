export { Client } from "./client.js";
export { ClientError, Refused, Undelivered, Unreachable } from "./errors.js";
export { getVisitor } from "./visitor.js";
