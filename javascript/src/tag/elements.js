// Renders the elements that have `data-banditd` attributes, and reports their clicks.

import { createTextSetter } from "./text.js";

/** @import { Banditd, Decision } from "../../types/browser.js" */
/** @typedef {HTMLElement & { dataset: { banditd: string } }} ExperimentElement */
/**
 * @typedef {object} ElementState
 * @property {ReturnType<typeof createTextSetter>} setText
 * @property {string} [experiment] A framework may reuse an element for another experiment.
 * @property {string} [text]
 * @property {boolean} [followsUnit] False after a fallback, which a late decision must not replace.
 */

const MIDDLE_BUTTON = 1;

/**
 * Skip the CSS transitions in `elements`, which would fade from the control to the variant.
 * @param {Set<Element | null | undefined>} elements
 */
function finishTransitions(elements) {
  for (const animation of document.getAnimations()) {
    const { target } = /** @type {KeyframeEffect} */ (animation.effect);
    if (animation instanceof CSSTransition && elements.has(target?.closest("[data-banditd]"))) animation.finish();
  }
}

/** @param {{ unitId: string }} client */
export function fillUnitInputs(client) {
  for (const input of /** @type {NodeListOf<HTMLInputElement>} */ (
    document.querySelectorAll("input[data-banditd-unit]")
  )) {
    input.value = client.unitId;
  }
}

/**
 * @param {Banditd} client
 * @param {boolean} [isLate] The page's current elements have been revealed already, so they keep the control.
 */
export function renderElements(client, isLate) {
  /** @type {WeakMap<Element, ElementState>} */
  const states = new WeakMap();
  /** @type {Element[]} */
  const revealedElements = [];
  const listElements = () => /** @type {NodeListOf<ExperimentElement>} */ (document.querySelectorAll("[data-banditd]"));
  const fillInputs = () => fillUnitInputs(client);

  /**
   * Set the `data-variant` attribute and the text of `element`. A new element is hidden until then.
   * @type {(element: ExperimentElement, state: ElementState, isNew?: boolean) => Promise<void>}
   */
  async function renderElement(element, state, isNew) {
    const experiment = element.dataset.banditd;
    // An animation leaves the style attribute alone, which a framework or a Content Security Policy may control.
    const animation = isNew ? element.animate({ visibility: ["hidden", "hidden"] }, { fill: "both" }) : undefined;
    /** @type {Decision<{ text?: unknown }>} */
    const { variant, payload, reason } = await client.choose(experiment);
    if (state.experiment === experiment) {
      state.followsUnit = !!variant || reason === "pending";
      if (variant) {
        element.dataset.variant = variant;
        state.text = typeof payload?.text === "string" ? payload.text : undefined;
        state.setText(state.text);
      }
    }
    animation?.cancel();
    // Both passes run once for all elements of a batch. The second covers what the page's own code has changed.
    if (revealedElements.push(element) === 1) {
      queueMicrotask(() => {
        const elements = new Set(revealedElements.splice(0));
        finishTransitions(elements);
        requestAnimationFrame(() => finishTransitions(elements));
        fillInputs();
      });
    }
  }

  function scanDocument() {
    fillInputs();
    for (const element of listElements()) {
      const state = states.get(element) ?? { setText: createTextSetter(element) };
      states.set(element, state);
      if (state.experiment !== element.dataset.banditd) {
        if (state.experiment) delete element.dataset.variant;
        state.experiment = element.dataset.banditd;
        state.text = state.followsUnit = undefined;
        if (!isLate) renderElement(element, state, true);
      }
      state.setText(state.text);
    }
  }

  /** @param {MouseEvent} event */
  function reportClick({ target, type, button }) {
    const findAncestor = (/** @type {string} */ selector) => /** @type {Element} */ (target).closest?.(selector);
    const dataset = /** @type {ExperimentElement | null} */ (findAncestor("[data-banditd-reward]"))?.dataset;
    // A middle click opens a link in a new tab, and does nothing elsewhere.
    if (dataset && (type === "click" || (button === MIDDLE_BUTTON && findAncestor("a[href]")))) {
      client.reward(dataset.banditdReward || dataset.banditd, { goal: dataset.banditdGoal });
    }
  }

  // A mutation observer runs before the browser paints the added elements, so the original text never flashes.
  new MutationObserver(scanDocument).observe(document, {
    childList: true,
    characterData: true,
    subtree: true,
    attributeFilter: ["data-banditd"],
  });
  addEventListener("submit", fillInputs, true);
  addEventListener("click", reportClick, true);
  addEventListener("auxclick", reportClick, true);
  client.subscribe(() => {
    fillInputs();
    for (const element of listElements()) {
      const state = states.get(element);
      if (state?.followsUnit) renderElement(element, state);
    }
  });
  scanDocument();
  isLate = false;
}
