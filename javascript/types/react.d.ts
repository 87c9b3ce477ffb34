import type { ReactNode } from "react";
import type { Banditd, Context, Decision, Options } from "./browser.js";

export interface ProviderProps {
  /**
   * The options of `connect`. A change of `consent`, `unitId`, `token` or `context` is passed on to the client.
   * A provider without them uses the client of the provider around it.
   */
  options?: Options | undefined;
  /** The result of the server client's `chooseMany`. These decisions are rendered without a request. */
  decisions?: Record<string, Decision> | undefined;
  children?: ReactNode | undefined;
}

export interface DecisionState<Payload> extends Decision<Payload, string> {
  /** True until the decision arrives or times out. Meanwhile `variant` is the fallback, so hide what depends on it. */
  isLoading: boolean;
  /** Report a conversion. It can be used as an event handler. */
  reward(options?: { goal?: string | undefined } & object): void;
}

export function BanditdProvider(props: ProviderProps): ReactNode;

/** The visitor's decision: the provider's if it has one, or else one that is requested when the component mounts. */
export function useDecision<Payload = unknown>(
  experiment: string,
  options: { fallback: string; context?: Context | undefined },
): DecisionState<Payload>;

/** The id to pass to the checkout. It is "" on the server and during hydration. */
export function useUnitId(): string;

/** The browser client, for use in event handlers and effects. */
export function useBanditd(): Banditd;
