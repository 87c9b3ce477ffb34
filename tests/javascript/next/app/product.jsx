"use client";

import { useDecision, useUnitId } from "banditd/react";
import { useState } from "react";

/** @param {{ experiment: string, cartTotal: number }} props */
function BuyButton({ experiment, cartTotal }) {
  const { variant, isLoading, reward } = useDecision(experiment, { fallback: "fallback", context: { cartTotal } });
  return (
    <button id="buy" style={{ visibility: isLoading ? "hidden" : "visible" }} onClick={reward}>
      {variant}
    </button>
  );
}

/** @param {{ experiment: string }} props */
export function Product({ experiment }) {
  const [mountCount, setMountCount] = useState(1);
  const [cartTotal, setCartTotal] = useState(0);
  return (
    <main data-mount-count={mountCount}>
      <input type="hidden" value={useUnitId()} />
      <BuyButton key={mountCount} experiment={experiment} cartTotal={cartTotal} />
      <button id="remount" onClick={() => setMountCount(mountCount + 1)}>
        Remount
      </button>
      <button id="add" onClick={() => setCartTotal(100)}>
        Add
      </button>
    </main>
  );
}
