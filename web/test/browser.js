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
    args: [
      "--enable-unsafe-webgpu",
      // Without a GPU, a WebGPU canvas is shown only if the compositor is on SwiftShader too.
      "--enable-features=Vulkan",
      "--use-vulkan=swiftshader",
      "--use-angle=swiftshader",
      "--use-fake-device-for-media-stream",
      "--use-fake-ui-for-media-stream",
    ],
    // Chromium will not start its sandbox as root.
    chromiumSandbox: process.getuid?.() !== 0,
  });
  return {
    version: browser.version(),
    close: () => browser.close(),
    /** `prelude` runs in the page before its own scripts. Requests that match `missing` fail. */
    async open(path, prelude, missing) {
      const page = await browser.newPage();
      page.setDefaultTimeout(120_000);
      page.on("pageerror", (error) => onError(error.message));
      if (missing) await page.route(missing, (route) => route.abort());
      else page.on("console", (line) => line.type() === "error" && onError(line.text()));
      if (prelude) await page.addInitScript(prelude);
      await page.goto(`http://127.0.0.1:${server.address().port}/${path}`);
      return page;
    },
  };
}
