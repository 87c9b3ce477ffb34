"use client";

import { useState } from "react";

/** @param {{ experiment: string }} props */
export function Label({ experiment }) {
  const [count, setCount] = useState(0);
  return (
    <button id="label" data-banditd={experiment} data-count={count} onClick={() => setCount(count + 1)}>
      {count % 2 === 0 && <svg width="8" height="8" />}
      {count > 0 && "Still "}Old {count}
      {count % 2 === 0 && <b>items</b>}
    </button>
  );
}
