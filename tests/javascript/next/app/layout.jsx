import { BanditdProvider } from "banditd/react";

export const dynamic = "force-dynamic";

// Records each error, and each state of the button that a frame has shown.
const RECORD_PAGE = `
  window.messages = { errors: [], frames: [] };
  console.error = (...parts) => messages.errors.push(parts.join(" "));
  addEventListener("error", (event) => messages.errors.push(event.message));
  (function recordFrame() {
    const button = document.querySelector("#buy");
    const text = button && getComputedStyle(button).visibility == "visible" && button.textContent;
    if (text && text != messages.frames.at(-1)) messages.frames.push(text);
    requestAnimationFrame(recordFrame);
  })();
`;

/** @param {{ children: import("react").ReactNode }} props */
export default function Layout({ children }) {
  const options = { url: process.env.BANDITD_URL, key: process.env.BROWSER_KEY ?? "", timeout: 15_000 };
  return (
    <html lang="en">
      <head>
        <link rel="icon" href="data:," />
        <script dangerouslySetInnerHTML={{ __html: RECORD_PAGE }} />
      </head>
      <body>
        <BanditdProvider options={options}>{children}</BanditdProvider>
      </body>
    </html>
  );
}
