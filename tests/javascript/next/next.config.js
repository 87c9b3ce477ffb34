import { resolve } from "node:path";

export default {
  // The tests copy this app to dist/*/next, from where it finds React and Next.js in the checkout.
  turbopack: { root: resolve(import.meta.dirname, "../../..") },
  // Minification takes a large part of the build, and no test depends on it.
  experimental: { turbopackMinify: false, turbopackSourceMaps: false },
};
