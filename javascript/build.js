// Bundles the files that the service serves, and copies the loader into the pages that contain the snippet.
// The results are committed, so that installing and running the service needs no Node.js.
// With --check, it writes nothing, and fails if any of them is out of date.

import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { build } from "esbuild";
import { minify } from "terser";

const ROOT = join(import.meta.dirname, "..");
const SERVED_DIRECTORY = "service/banditd/api/browser";
const SNIPPET_PAGES = ["docs/clients.md", "docs/guide.md", "examples/shop/page.html"];

/** Internal members, which the minifier may rename. No public option, stored field or browser API has these names. */
const INTERNAL_PROPERTIES = new RegExp(
  `^(${[
    "listNames|loadItem|saveItem|clearArea|loadId|findId|getId|isNew|syncId|eraseStorage|resetId|postJson|deliverRequest",
    "sendConversion|resendConversions|requestEntry|loadDecision|clearEntries|contextKey|isIneligible|isStale|failure|promise",
    "storage|transport|forcedVariants|isStoredUnit|onTimeout|resolveUnitId|initialDeadline|setText|followsUnit|entriesByExperiment",
  ].join("|")})$`,
);

/** @type {(entryPoint: string, overrides: import("esbuild").BuildOptions) => Promise<string>} */
async function bundleScript(entryPoint, overrides) {
  const entryPoints = [join(import.meta.dirname, "src", entryPoint)];
  const options = { bundle: true, minify: true, mangleProps: INTERNAL_PROPERTIES, target: "es2022" };
  const { outputFiles } = await build({ ...options, ...overrides, entryPoints, write: false });
  return outputFiles[0].text;
}

/** @param {string} path Relative to the repository. */
const readText = (path) => readFile(join(ROOT, path), "utf8");

// The loader is pasted into templates, many of which would interpolate a `${…}`.
const loader = await bundleScript("tag/loader.js", { format: "iife", supported: { "template-literal": false } });
// A second minifier saves another 3%, which the script needs to stay under 5 kB gzipped.
const script = await minify(await bundleScript("tag/index.js", { format: "iife" }), {
  ecma: 2020,
  compress: { passes: 3 },
});
const outputs = new Map([
  [`${SERVED_DIRECTORY}/banditd.js`, `${script.code}\n`],
  [`${SERVED_DIRECTORY}/banditd.mjs`, await bundleScript("browser/index.js", { format: "esm" })],
  [`${SERVED_DIRECTORY}/banditd.d.mts`, await readText("javascript/types/browser.d.ts")],
  ["service/banditd/console/examples/loader.js", loader],
]);
for (const path of SNIPPET_PAGES) {
  const page = await readText(path);
  outputs.set(
    path,
    page.replace(/(?<=<script data-src=[^>]*>).*?(?=<\/script>)/s, () => `\n${loader}`),
  );
}

for (const [path, text] of outputs) {
  if (!process.argv.includes("--check")) {
    await writeFile(join(ROOT, path), text);
  } else if (text !== (await readText(path))) {
    console.error(`${path} is out of date: run "npm run build"`);
    process.exitCode = 1;
  }
}
