// An element that React renders, for the script tag to change.

import { Label } from "./label.jsx";

/** @param {{ searchParams: Promise<{ experiment: string }> }} props */
export default async function Page({ searchParams }) {
  return <Label experiment={(await searchParams).experiment} />;
}
