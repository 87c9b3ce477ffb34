import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig([
  // `npm run build` generates the last two.
  globalIgnores([".venv/", ".tools/", "dist/", "service/banditd/api/browser/", "service/banditd/console/examples/"]),
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" } },
  { files: ["service/**", "examples/**", "javascript/src/**"], languageOptions: { globals: globals.browser } },
  { files: ["javascript/build.js", "benchmarks/**", "tests/**"], languageOptions: { globals: globals.node } },
  { files: ["**/*.jsx"], languageOptions: { globals: globals.browser, parserOptions: { ecmaFeatures: { jsx: true } } } },
]);
