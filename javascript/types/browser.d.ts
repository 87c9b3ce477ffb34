type Attribute = string | number | boolean;
export type Context = Record<string, Attribute | readonly Attribute[] | null | undefined>;

export type Reason =
  | "assigned"
  | "sticky"
  | "forced"
  | "draft"
  | "paused"
  | "finished"
  | "bot"
  | "invalid_unit"
  | "holdout"
  | "ineligible"
  | "excluded"
  | "retired"
  | "suspended"
  | "degraded"
  /** The request failed or timed out, so this is the last stored decision. */
  | "remembered"
  /** The request failed or timed out, or the experiment is unknown, so this is the `fallback` option. */
  | "fallback"
  /** Consent is pending and the visitor has no stored id, so this is the `fallback` option. */
  | "pending";

export interface Decision<Payload = unknown, Variant = string | null> {
  experiment: string;
  /** Null if no decision is available and `choose` was given no `fallback`. */
  variant: Variant;
  payload: Payload | null;
  /** Null when the decision was not recorded. */
  decision_id: string | null;
  /** Null for a browser key, because it would reveal results. */
  probability: number | null;
  reason: Reason;
}

/** Of the other strings, "true", "yes" and "1" mean `true`, and the rest mean `false`. */
export type Consent = boolean | "pending" | (string & {});

export interface Options {
  /** A browser key. */
  key: string;
  /** The base URL of the service. It is required unless this module is imported from the service. */
  url?: string | undefined;
  /** Your own id for the visitor. By default, a random one that is stored in localStorage. */
  unitId?: string | number | null | undefined;
  /** A link token for `unitId`, with which the options have the effect of `identify`. */
  token?: string | undefined;
  context?: Context | undefined;
  /**
   * With `false`, storage is neither read nor written. With "pending", an id that was stored with an earlier
   * consent is used, and a visitor without one is not enrolled until `consent` is called.
   */
  consent?: Consent | undefined;
  /** Also keep the visitor's id in a cookie for this domain and its subdomains. */
  cookieDomain?: string | undefined;
  /** The timeout of `choose` in milliseconds. The default is 1000. */
  timeout?: number | undefined;
}

export interface Banditd {
  /** The id to pass to the checkout. Set it before the first `choose` to use your own. */
  unitId: string;
  /** Sent with every later `choose`. */
  context?: Context | undefined;
  /** The visitor's variant. It never rejects, and calls made together share one request. */
  choose<Payload = unknown>(
    experiment: string,
    options: { fallback: string; context?: Context | undefined },
  ): Promise<Decision<Payload, string>>;
  choose<Payload = unknown>(
    experiment: string,
    options?: { context?: Context | undefined },
  ): Promise<Decision<Payload>>;
  /** Report a conversion, even as the page closes. The experiment's `reward.source` must be "browser". */
  reward(experiment: string, options?: { goal?: string | undefined }): void;
  /**
   * At sign-in, switch to the account's id, and link the anonymous visitor to it with a `token` from the back end.
   * At sign-out, pass null. It resolves after the first attempt to link, and never rejects.
   */
  identify(unitId: string | number | null, token?: string): Promise<void>;
  /** `true` stores the visitor id. `false` deletes everything that the client has stored, in every tab. */
  consent(value: Consent): void;
  /** Call `listener` when the unit, consent or context changes. The result removes it. The snippet adds this on load. */
  subscribe(listener: () => void): () => void;
}

export function connect(options: Options): Banditd;

declare global {
  /** Created by the snippet, or by the script tag unless that fails to load. */
  var banditd: Banditd | undefined;
}
