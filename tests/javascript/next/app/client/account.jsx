"use client";

import { BanditdProvider } from "banditd/react";
import { useEffect, useState } from "react";
import { Product } from "../product.jsx";

/**
 * A test changes the provider's options with `setOptions`, as a consent banner or a sign-in would.
 * @param {{ experiment: string, initialOptions: import("banditd").Options }} props
 */
export function Account({ experiment, initialOptions }) {
  const [options, setOptions] = useState({});
  useEffect(() => void Object.assign(window, { setOptions }), []);
  return (
    <BanditdProvider options={{ ...initialOptions, ...options }}>
      <Product experiment={experiment} />
    </BanditdProvider>
  );
}
