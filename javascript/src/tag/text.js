// Replaces an element's text without adding or removing nodes, which a framework may own.

/**
 * Return whether the text of `element` is not part of its parent's label: it is an icon, or has its own experiment.
 *
 * A text without letters, digits or currency signs is an icon. An icon font draws its text, as in
 * `<i class="material-icons">search</i>`. A label in an element with such a class, such as `with-icon`, differs in
 * having a capital letter or several words.
 * @param {Element} element
 */
const isOutsideLabel = (element) =>
  element.matches("svg,style,script,[aria-hidden=true],[data-banditd]") ||
  /^[^\p{L}\p{N}\p{Sc}]+$/u.test(element.textContent) ||
  (element.matches("i[class],[class*=icon],[class*=symbols]") && !/[A-Z]|\S\s+\S/.test(element.textContent));

/**
 * Return a function that shows a text in `element`, or restores the original text if it gets undefined.
 * Call it again after a mutation: it reapplies the text, unless the page has set a message such as "Saving…".
 * @param {Element} element
 */
export function createTextSetter(element) {
  /** @type {Map<Text, string>} The page's own text of each node that was changed. */
  const originalTexts = new Map();
  /** @type {string | undefined} */
  let shownText;

  /** @type {(parent: Element) => Text[]} */
  const listTextNodes = (parent) =>
    [...parent.childNodes].flatMap((node) => {
      if (node instanceof Text) return node.data.trim() || originalTexts.has(node) ? node : [];
      return node instanceof Element && !isOutsideLabel(node) ? listTextNodes(node) : [];
    });

  return (/** @type {string | undefined} */ text) => {
    if (text !== shownText) {
      originalTexts.forEach((originalText, node) => (node.data = originalText));
      originalTexts.clear();
      shownText = text;
    }
    if (text === undefined) return;
    const nodes = listTextNodes(element);
    const firstText = nodes[0]?.data ?? "";
    if (
      originalTexts.size &&
      nodes.length < 2 &&
      !firstText.includes(text) &&
      ![...originalTexts.values()].includes(firstText)
    )
      return;
    if (!nodes.length) nodes.push(element.appendChild(new Text()));
    nodes.forEach((node, index) => {
      // The spaces between a label and its icon are kept.
      const newText = index
        ? ""
        : (element.firstElementChild && node.data.replace(/\S(.*\S)?/s, () => text.trim())) || text;
      if (node.data !== newText) {
        originalTexts.set(node, node.data);
        node.data = newText;
      }
    });
  };
}
