// The query parameters that force variants, as in `?banditd.headline=warm`.

export const PREVIEW_PREFIX = "banditd.";

/**
 * Apply the parameters of `url` to `forcedVariants`. An empty value removes the experiment.
 * @param {Map<string, string>} forcedVariants By experiment id.
 * @param {string} url Absolute or relative.
 */
export function applyPreviewQuery(forcedVariants, url) {
  for (const [name, variant] of new URLSearchParams(/^[^#?]*\?([^#]*)/.exec(url)?.[1])) {
    if (name.startsWith(PREVIEW_PREFIX))
      forcedVariants[variant ? "set" : "delete"](name.slice(PREVIEW_PREFIX.length), variant);
  }
}
