"use client";
// React bindings. `types/react.d.ts` documents them.

import {
  createContext,
  createElement,
  use,
  useEffect,
  useLayoutEffect,
  useMemo,
  useState,
  useSyncExternalStore,
} from "react";
import { connect } from "./browser/index.js";
import { buildFallback } from "./decision.js";

/** @import { Banditd, Context, Decision, Options } from "../types/browser.js" */
/** @import * as types from "../types/react.js" */
/**
 * @typedef {object} Store
 * @property {Banditd} client
 * @property {Options} options The options that have been applied to `client`.
 * @property {Map<string, Decision>} decisions What has been shown, so that a component that mounts again does not wait.
 */

/** @type {import("react").Context<{ store?: Store, serverDecisions: Record<string, Decision> }>} */
const ProviderContext = createContext({ serverDecisions: {} });

/** @type {Map<string, Store>} A page has one client per key, however often its provider mounts. */
const browserStores = new Map();

/** @param {Options} options */
function getStore(options) {
  const store = browserStores.get(options.key) ?? { client: connect(options), options, decisions: new Map() };
  // A server renders for many visitors, who must not share a client.
  if (globalThis.document) browserStores.set(options.key, store);
  return store;
}

/**
 * Pass the options that have changed to the client.
 * @param {Store} store
 * @param {Options} options
 */
function applyOptions(store, options) {
  const { client, options: previous } = store;
  const { consent, unitId = null, token, context } = (store.options = options);
  if (consent !== previous.consent) client.consent(consent ?? true);
  if (unitId !== (previous.unitId ?? null) || token !== previous.token) {
    if (previous.unitId != null && unitId !== previous.unitId) store.decisions.clear();
    client.identify(unitId, token);
  }
  if (JSON.stringify(context) !== JSON.stringify(previous.context)) client.context = context;
}

/** @type {typeof types.BanditdProvider} */
export function BanditdProvider({ options, decisions, children }) {
  const parent = use(ProviderContext);
  const [store] = useState(() => (options ? getStore(options) : parent.store));
  // A layout effect runs before the effects in which the children request their decisions.
  useLayoutEffect(() => {
    if (store && options) applyOptions(store, options);
  }, [store, options]);
  const value = useMemo(
    () => ({ store, serverDecisions: { ...parent.serverDecisions, ...decisions } }),
    [store, parent.serverDecisions, decisions],
  );
  return createElement(ProviderContext, { value }, children);
}

function useStore() {
  const { store } = use(ProviderContext);
  if (!store) throw new Error("a banditd hook must be used inside a <BanditdProvider> that has `options`");
  return store;
}

/** @type {typeof types.useBanditd} */
export const useBanditd = () => useStore().client;

const subscribeToNothing = () => () => {};

/** @type {typeof types.useUnitId} */
export function useUnitId() {
  const { client } = useStore();
  return useSyncExternalStore(
    client.subscribe,
    () => client.unitId,
    () => "",
  );
}

/** @type {typeof types.useDecision} */
export function useDecision(experiment, { fallback, context }) {
  const { client, decisions } = useStore();
  const { serverDecisions } = use(ProviderContext);
  const serverDecision = Object.hasOwn(serverDecisions, experiment) ? serverDecisions[experiment] : undefined;
  // While it hydrates, a component must render what the server did, even if another one has its decision already.
  const shownDecision = useSyncExternalStore(
    subscribeToNothing,
    () => decisions.get(experiment),
    () => undefined,
  );
  const [received, setReceived] = useState(/** @type {Decision | undefined} */ (undefined));
  const contextJson = JSON.stringify(context ?? {});

  useEffect(() => {
    if (serverDecision) return;
    let isCurrent = true;
    let hasFailed = false;
    async function requestDecision() {
      // A component that has shown its fallback keeps it until it mounts again.
      if (hasFailed) return;
      const decision = await client.choose(experiment, { context: /** @type {Context} */ (JSON.parse(contextJson)) });
      if (!isCurrent) return;
      hasFailed = decision.reason === "fallback";
      if (decision.variant !== null) decisions.set(experiment, decision);
      setReceived(decision);
    }
    requestDecision();
    const unsubscribe = client.subscribe(requestDecision);
    return () => {
      isCurrent = false;
      unsubscribe();
    };
  }, [client, decisions, experiment, contextJson, serverDecision]);

  const decision = serverDecision ?? (received?.experiment === experiment ? received : shownDecision);
  return useMemo(
    () => ({
      .../** @type {Decision<any>} */ (decision ?? buildFallback(experiment, null)),
      variant: decision?.variant ?? fallback,
      isLoading: !decision,
      reward(options) {
        // A click on the fallback says nothing about the variant that the service may have assigned.
        if (decision && decision.reason !== "fallback") client.reward(experiment, { goal: options?.goal });
      },
    }),
    [client, decision, experiment, fallback],
  );
}
