// The decision is made on the server.

import { BanditdProvider } from "banditd/react";
import { Client } from "banditd/server";
import { headers } from "next/headers";
import { Product } from "./product.jsx";

/** @param {{ searchParams: Promise<{ experiment: string, timeout?: string }> }} props */
export default async function Page({ searchParams }) {
  const { experiment, timeout = 15_000 } = await searchParams;
  const visitor = JSON.parse(decodeURIComponent((await headers()).get("x-visitor") ?? ""));
  const client = new Client({ timeout: Number(timeout) });
  const decisions = await client.chooseMany({ [experiment]: "fallback" }, visitor.unitId, visitor.options);
  return (
    <BanditdProvider decisions={decisions}>
      <Product experiment={experiment} />
    </BanditdProvider>
  );
}
