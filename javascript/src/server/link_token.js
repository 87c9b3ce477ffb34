// The token with which a browser key may link its visitor id to one unit. The service verifies the same HMAC.

const MAX_LIFETIME_SECONDS = 7 * 86_400;

const encodeText = (/** @type {string} */ text) => new TextEncoder().encode(text);
const encodeHex = (/** @type {ArrayBuffer} */ bytes) => new Uint8Array(bytes).toHex();

/**
 * @param {string} serverKey
 * @param {string} unitId
 * @param {number} expiresIn The token's lifetime in seconds.
 */
export async function signLinkToken(serverKey, unitId, expiresIn) {
  if (!(expiresIn > 0 && expiresIn <= MAX_LIFETIME_SECONDS)) {
    throw new RangeError(`expiresIn must be above 0 and at most ${MAX_LIFETIME_SECONDS} seconds, got ${expiresIn}`);
  }
  // The service stores only this digest of the key.
  const keyDigest = encodeHex(await crypto.subtle.digest("SHA-256", encodeText(serverKey)));
  const signingKey = await crypto.subtle.importKey(
    "raw",
    encodeText(keyDigest),
    { name: "HMAC", hash: "SHA-256" },
    false,
    ["sign"],
  );
  const expiresAt = Math.floor(Date.now() / 1000 + expiresIn);
  const signature = await crypto.subtle.sign("HMAC", signingKey, encodeText(`banditd-link.${expiresAt}.${unitId}`));
  return `${expiresAt}.${encodeHex(signature)}`;
}
