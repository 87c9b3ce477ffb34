/**
 * Return the decision that stands in for one from the service.
 * @template {string | null} Variant
 * @param {string} experiment
 * @param {Variant} variant
 * @param {import("../types/browser.js").Reason} reason
 * @returns {import("../types/browser.js").Decision<any, Variant>}
 */
export const buildFallback = (experiment, variant, reason = "fallback") => ({
  experiment,
  variant,
  payload: null,
  decision_id: null,
  probability: null,
  reason,
});
