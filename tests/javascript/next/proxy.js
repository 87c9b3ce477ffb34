import { getVisitor } from "banditd/server";
import { NextResponse } from "next/server";

/** @param {Request} request */
export function proxy(request) {
  const visitor = getVisitor(request);
  const headers = new Headers(request.headers);
  headers.set("x-visitor", encodeURIComponent(JSON.stringify(visitor)));
  // A site that asks for consent sets the cookie only once the visitor has given it.
  return NextResponse.next({ request: { headers }, headers: { "set-cookie": visitor.cookie } });
}

export const config = { matcher: "/((?!_next/).*)" };
