// Repeated groups of fields, as the template macro `render_rows` renders them.
import { getElement, listElements } from "./dom.js";

/** @param {Element} parent */
export const getFirstInput = (parent) => getElement("input", HTMLInputElement, parent);

/**
 * Append an empty copy of the last row, without its errors, hints and placeholders, and return it.
 * @param {Element} container
 */
export function addRow(container) {
  const row = /** @type {HTMLElement} */ (getElement(".row:last-child", HTMLElement, container).cloneNode(true));
  const index = container.children.length;
  row.ariaLabel &&= row.ariaLabel.replace(/\d+$/, String(index + 1));
  for (const field of listElements(".field", HTMLElement, row)) {
    const label = getElement("label", HTMLLabelElement, field);
    const control = /** @type {HTMLInputElement | HTMLSelectElement} */ (getElement("[name]", HTMLElement, field));
    for (const name of ["value", "placeholder", "aria-invalid", "aria-describedby", "disabled"]) control.removeAttribute(name);
    control.value = control instanceof HTMLSelectElement ? control.options[0].value : "";
    control.name = control.name.replace(/\.\d+\./, `.${index}.`);
    label.htmlFor = control.id = `${control.name}-field`;
    field.replaceChildren(label, control);
  }
  return container.appendChild(row);
}
