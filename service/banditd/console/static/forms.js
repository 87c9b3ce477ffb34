// Progressive enhancement of the experiment forms: extra rows, pasted lists and policy hints.
import { getElement, listElements } from "./dom.js";
import { addRow, getFirstInput } from "./rows.js";

/** @param {number} count */
const formatCount = (count) => Math.ceil(count).toLocaleString("en");
/** @param {number} fraction */
const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(3))}%`;

/**
 * Distribute several pasted lines over the empty name fields, adding rows as needed.
 * @param {ClipboardEvent} event
 * @param {Element} container
 */
function pasteVariantNames(event, container) {
  const lines = event.clipboardData?.getData("text").split(/[\r\n]+/) ?? [];
  const names = lines.map((line) => line.trim()).filter(Boolean);
  const input = event.target;
  if (names.length < 2 || !(input instanceof HTMLInputElement) || !input.name.endsWith(".id")) return;
  event.preventDefault();
  let row = input.closest(".row");
  for (const name of names) {
    while (row && getFirstInput(row).value) row = row.nextElementSibling;
    row ??= addRow(container);
    getFirstInput(row).value = name;
  }
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

/**
 * Make Enter go to the next row. In a row whose first field is empty, it submits the form.
 * @param {KeyboardEvent} event
 * @param {Element} container
 */
function focusNextRow(event, container) {
  const input = event.target;
  if (event.key !== "Enter" || event.isComposing || !(input instanceof HTMLInputElement)) return;
  if (!getFirstInput(input.closest(".row") ?? container).value.trim()) return;
  event.preventDefault();
  getFirstInput(input.closest(".row")?.nextElementSibling ?? addRow(container)).focus();
}

/**
 * Parse a number as the service does: with a decimal point or comma, or as a percentage.
 * @param {string} text
 */
const parseNumber = (text) => Number(text.replace(",", ".").replace("%", "")) / (text.includes("%") ? 100 : 1);

/**
 * Describe the schedule `max(min_epsilon, epsilon * decay ** decisionCount)` in numbers of visitors.
 * @param {Record<string, number>} parameters
 * @param {number} decisionCount
 */
function describeDecay({ epsilon = 1, decay, min_epsilon: minEpsilon = 0 }, decisionCount) {
  if (![epsilon, decay, minEpsilon].every((value) => value >= 0 && value <= 1)) {
    return "Each of these must be a number from 0 to 1.";
  }
  if (decay === 1 || epsilon <= minEpsilon) {
    return `ε stays at ${formatPercent(Math.max(epsilon, minEpsilon))} for any number of visitors.`;
  }
  /** @param {number} target */
  const formatVisitorsUntil = (target) => formatCount(Math.max(1, Math.log(target / epsilon) / Math.log(decay)));
  const longTermClause = minEpsilon
    ? `reaches its floor of ${formatPercent(minEpsilon)} after ${formatVisitorsUntil(minEpsilon)}`
    : `falls to a hundredth of its initial value after ${formatVisitorsUntil(epsilon / 100)}`;
  const description = `ε halves every ${formatVisitorsUntil(epsilon / 2)} visitors, and ${longTermClause}.`;
  if (!decisionCount) return description;
  const currentEpsilon = Math.max(minEpsilon, epsilon * decay ** decisionCount);
  return `${description} With the ${formatCount(decisionCount)} so far, it would be ${formatPercent(currentEpsilon)} now.`;
}

/** Disable the policies that do not support the selected reward type, and update the descriptions of decay. */
function updatePolicyOptions() {
  const rewardType = listElements("[name='reward.type']:checked", HTMLInputElement)[0]?.value;
  const decisionCount = Number(getElement("[data-decisions]", HTMLElement).dataset.decisions);
  for (const policy of listElements(".policy", HTMLElement)) {
    const radio = getElement("[type=radio]", HTMLInputElement, policy);
    const isCompatible = policy.dataset.rewards?.split(" ").includes(rewardType);
    policy.classList.toggle("incompatible", !isCompatible);
    // A disabled radio button is not submitted, so the selected one stays enabled.
    radio.disabled = !isCompatible && !radio.checked;
    const output = policy.querySelector("output");
    if (!output) continue;
    const entries = listElements("[data-parameter]", HTMLInputElement, policy).map((input) => [
      input.dataset.parameter,
      parseNumber(input.value || input.placeholder),
    ]);
    const description = describeDecay(Object.fromEntries(entries), decisionCount);
    // Screen readers announce every assignment to an <output>.
    if (output.value !== description) output.value = description;
  }
}

for (const button of listElements("[data-add-row]", HTMLElement)) {
  const container = getElement(`[data-rows="${button.dataset.addRow}"]`, HTMLElement);
  button.addEventListener("click", () => getFirstInput(addRow(container)).focus());
  container.addEventListener("keydown", (event) => focusNextRow(event, container));
  container.addEventListener("paste", (event) => pasteVariantNames(event, container));
}
document.addEventListener("input", updatePolicyOptions);
updatePolicyOptions();
