interface Document {
  /** True while the browser renders the page ahead of navigation. Only Chromium defines it. */
  readonly prerendering?: boolean;
}
