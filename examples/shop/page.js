// The shop's checkout, and its table of results.

const CHECKOUT_TIMEOUT_MS = 10_000;

const getElement = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const form = document.forms[0];
const receipt = getElement("receipt");

// The id is generated here and not rendered into the page, which the Back button would show again. It changes
// only after a confirmed order: a request that failed may have been stored, and its retry must not order twice.
const generateOrderId = () => crypto.getRandomValues(new Uint8Array(8)).toHex();
let orderId = generateOrderId();

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  form.buy.disabled = true;
  try {
    const response = await fetch("/checkout", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ ...Object.fromEntries(new FormData(form)), id: orderId }),
      signal: AbortSignal.timeout(CHECKOUT_TIMEOUT_MS),
    });
    if (!response.ok) throw new Error(`the checkout returned status ${response.status}`);
    receipt.textContent = (await response.json()).message;
    receipt.className = "";
    orderId = generateOrderId();
  } catch (error) {
    console.error(error);
    receipt.textContent = "We could not confirm your order. Check your connection and try again.";
    receipt.className = "failed";
  } finally {
    form.buy.disabled = false;
  }
});

getElement("reset-visitor").addEventListener("click", () => {
  window.banditd?.consent(false);
  location.assign("/");
});

// The results come from banditd, so the page does not wait for them. The shop's template has escaped them.
getElement("results").innerHTML = await (await fetch("/results")).text();
