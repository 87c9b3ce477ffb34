import type { Context, Decision as BrowserDecision } from "./browser.js";

export type { Context, Reason } from "./browser.js";
export type Decision<Payload = unknown> = BrowserDecision<Payload, string>;
export type Id = string | number | bigint;
/** A number, or a decimal string such as "59.90". */
export type Amount = number | string;
export type Status = "counted" | "duplicate" | "unmatched" | "expired" | "queued" | "rejected" | "unconverted";

export interface ClientOptions {
  /** The default is BANDITD_URL, or else port 8000 on the local host. */
  url?: string | undefined;
  /** A server key. The default is BANDITD_KEY. */
  key?: string | undefined;
  /** The timeout of `choose` and `chooseMany` in milliseconds. The default is 500. */
  timeout?: number | undefined;
  /** For how many milliseconds a report is retried, and the timeout of `stats`. The default is 10,000. */
  retryTimeout?: number | undefined;
  /** Receives the cause of each fallback and rejected event. The default is `console`. */
  logger?: { warn(message: string): void } | undefined;
}

export interface ChooseOptions {
  context?: Context | undefined;
  /** The visitor's User-Agent header, to keep crawlers out of the results. */
  userAgent?: string | null | undefined;
  /** `false` looks the unit up without enrolling it. */
  record?: boolean | undefined;
  /** Variants to serve without recording anything, by experiment id. */
  force?: Record<string, string> | undefined;
}

export interface RewardFields {
  value?: Amount | null | undefined;
  /** Your id for the event, such as the order number. A repeat is counted once. */
  eventId?: Id | null | undefined;
  occurredAt?: Date | string | null | undefined;
  goal?: string | null | undefined;
  currency?: string | null | undefined;
}

/** An empty or missing id matches no decision, and is no error. */
export type RewardTarget = { unitId: Id | null | undefined } | { decisionId: string | null | undefined };

/** Without `experiment`, the event applies to all of the unit's experiments. */
export type RewardEvent = RewardFields & RewardTarget & { experiment?: string | undefined };

export type Refund = { currency?: string | undefined } & (
  { refundedTotal: Amount } | { refundId: Id; amount: Amount; reversed?: boolean | undefined }
);

export interface Assignment {
  experiment: string;
  unitId: Id;
  variant: string;
  probability?: number | null | undefined;
  controlProbability?: number | null | undefined;
  decidedAt?: Date | string | null | undefined;
  context?: Context | undefined;
}

export interface Outcome {
  status: Status;
  /** The explanation of any status other than `counted`. */
  detail: string | null;
  /** For an event of a batch, the outcome in each experiment that it applied to. */
  experiments: Record<string, Outcome>;
}

/** The main fields of the response of `/stats`. */
export interface Stats {
  experiment: string;
  state: "draft" | "running" | "paused" | "finished";
  count: number;
  variants: {
    id: string;
    count: number;
    conversions: number;
    reward_sum: number;
    weight: number;
    estimate: number | null;
    lift: number | null;
    lift_interval: [number, number] | null;
    [field: string]: unknown;
  }[];
  verdict: {
    action: "ship" | "keep_control" | "wait";
    variant: string | null;
    summary: string;
    [field: string]: unknown;
  };
  [field: string]: unknown;
}

/** Create one client and share it between requests. */
export class Client {
  constructor(options?: ClientOptions);
  /** The unit's decision. With a `fallback` variant, a failure is logged and not thrown. */
  choose<Payload = unknown>(
    experiment: string,
    unitId?: Id | null,
    options?: Omit<ChooseOptions, "force"> & {
      fallback?: string | undefined;
      force?: string | Record<string, string> | undefined;
    },
  ): Promise<Decision<Payload>>;
  /** The unit's decisions from one request. `experiments` maps ids to fallbacks, or lists ids without them. */
  chooseMany<Experiment extends string>(
    experiments: Record<Experiment, string> | Experiment[],
    unitId?: Id | null,
    options?: ChooseOptions,
  ): Promise<Record<Experiment, Decision>>;
  /** Reward one decision. */
  reward(experiment: string, options: RewardFields & RewardTarget): Promise<Outcome>;
  /** Reward the unit's decision in each experiment that has the goal. The outcomes are by experiment id. */
  rewardUnit(unitId: Id | null | undefined, options?: RewardFields): Promise<Record<string, Outcome>>;
  /** Send any number of rewards. The outcomes are in order, and that of an invalid event is `rejected`. */
  rewardBatch(events: Iterable<RewardEvent>): Promise<Outcome[]>;
  /** Refund the order `eventId`. */
  refund(eventId: Id, options: Refund): Promise<Outcome>;
  /** Record a ranking of variant ids, ordered from best to worst. */
  prefer(experiment: string, ranking: string[], options: { eventId: Id }): Promise<Outcome>;
  /** Make two ids one unit. `conflict` means that `alias` belongs to another unit, or the unit has too many. */
  link(unitId: Id, alias: Id): Promise<"linked" | "duplicate" | "conflict">;
  /** Record any number of assignments that another system made. The outcomes are in order. */
  importDecisions(
    decisions: Iterable<Assignment>,
  ): Promise<{ status: "recorded" | "duplicate" | "conflict" | "rejected"; detail: string | null }[]>;
  /** Sign a token for the browser client's `identify`, without a request. `expiresIn` is in seconds, 3600 by default. */
  createLinkToken(unitId: Id, options?: { expiresIn?: number | undefined }): Promise<string>;
  /** Send the `pending` of an `Undelivered` error. An event that had already arrived counts once. */
  resend(pending: string): Promise<void>;
  /** The results of the current run, or of an earlier `run`. */
  stats(experiment: string, options?: { run?: number | undefined }): Promise<Stats>;
}

export interface Visitor {
  /** The id from the visitor's cookie, or a new one. During a preview, it is one that is never enrolled. */
  unitId: string;
  /** A Set-Cookie value that stores or renews the visitor's id. Send it if the visitor has consented. */
  cookie: string;
  /** The user agent and any preview, to pass to `choose` or `chooseMany`. */
  options: ChooseOptions;
}

/** Identify the visitor of a Fetch API or node:http request. */
export function getVisitor(
  request: {
    url?: string | undefined;
    headers: { get(name: string): string | null } | Record<string, string | string[] | undefined>;
  },
  options?: { cookieDomain?: string | undefined },
): Visitor;

/** The base class of the errors that a method throws when a request fails. */
export class ClientError extends Error {}

/** The service rejected the request. A retry would be rejected too. */
export class Refused extends ClientError {
  status: number;
  detail: string;
}

/** No usable response arrived before the timeout. A retry may succeed. */
export class Unreachable extends ClientError {
  /** Undefined if there was no response. */
  status: number | undefined;
  /** The Retry-After header in milliseconds, or 0. */
  retryAfter: number;
}

/** A report was not acknowledged. Store `pending` and pass it to `resend` later. */
export class Undelivered extends Unreachable {
  pending: string;
}
