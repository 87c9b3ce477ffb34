// The decision is made in the browser, by a client that has the options in the query.

import { Account } from "./account.jsx";

/** @param {{ searchParams: Promise<{ experiment: string, options: string }> }} props */
export default async function Page({ searchParams }) {
  const { experiment, options } = await searchParams;
  return <Account experiment={experiment} initialOptions={JSON.parse(options)} />;
}
