// The browser test: `node run.js CHROMIUM [PART...]`. `scripts/test-browser` builds what it needs.

import { setTimeout as sleep } from "node:timers/promises";
import { launch } from "./browser.js";
import { testDemo } from "./demo.js";
import { testLayers, testShaders } from "./library.js";

const PARTS = { shaders: testShaders, layers: testLayers, demo: testDemo };
const PATIENCE_SECONDS = 150;

const [executable, ...chosen] = process.argv.slice(2);
if (!executable || !chosen.every((part) => Object.hasOwn(PARTS, part))) {
  console.error(`usage: run.js CHROMIUM [${Object.keys(PARTS).join("|")}]...`);
  process.exit(2);
}

let [passed, failed] = [0, 0];

function fail(name, message) {
  failed += 1;
  // Stack traces here show only the glue between Rust and JavaScript.
  console.log(`FAIL ${name}: ${message.split("\n    at ")[0]}`);
}

/** Throws only if the check hangs, as after a panic, since the rest of its part would hang too. */
async function check(name, body) {
  const start = Date.now();
  const outcome = body().then(
    () => void (passed += 1),
    (error) => fail(name, error.message),
  );
  if (await Promise.race([outcome, sleep(PATIENCE_SECONDS * 1000, true, { ref: false })])) {
    throw new Error(`${name} gave no answer in ${PATIENCE_SECONDS} s`);
  }
  if (process.env.VERBOSE) console.log(`${Date.now() - start} ms: ${name}`);
}

const browser = await launch(executable, (message) => fail("page", message));
console.log(`Chromium ${browser.version}`);
for (const part of chosen.length > 0 ? chosen : Object.keys(PARTS)) {
  const [start, earlier] = [Date.now(), passed + failed];
  await PARTS[part](browser, check).catch((error) => fail(part, error.message));
  const seconds = Math.round((Date.now() - start) / 1000);
  console.log(`${part}: ${passed + failed - earlier} checks in ${seconds} s`);
}
await browser.close();
console.log(`${passed} passed, ${failed} failed`);
process.exit(failed === 0 ? 0 : 1);
