// Serves the `web` folder on the loopback address, and opens its pages in headless Chromium.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".wasm": "application/wasm",
};

async function serve(request, response) {
  try {
    // Parsing the URL resolves every "..", so the path stays under the root.
    const path = join(ROOT, new URL(request.url, "http://127.0.0.1").pathname);
    const body = await readFile(path);
    response.writeHead(200, { "content-type": TYPES[extname(path)] ?? "text/plain" }).end(body);
  } catch {
    response.writeHead(404).end();
  }
}

/** `onError` hears of whatever a page throws or logs as an error. */
export async function launch(executablePath, onError) {
  const server = createServer(serve).listen(0, "127.0.0.1").unref();
  await once(server, "listening");
  const browser = await chromium.launch({
    executablePath,
    args: ["--enable-unsafe-webgpu"],
    // Chromium will not start its sandbox as root.
    chromiumSandbox: process.getuid?.() !== 0,
  });
  return {
    version: browser.version(),
    close: () => browser.close(),
    /** `prelude` runs in the page before its own scripts. */
    async open(path, prelude) {
      const page = await browser.newPage();
      page.setDefaultTimeout(120_000);
      page.on("pageerror", (error) => onError(error.message));
      page.on("console", (line) => line.type() === "error" && onError(line.text()));
      if (prelude) await page.addInitScript(prelude);
      await page.goto(`http://127.0.0.1:${server.address().port}/${path}`);
      return page;
    },
  };
}
