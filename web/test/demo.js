// Uses the demo page as a visitor would.

import assert from "node:assert/strict";
import { HEIGHT, WIDTH, assertRestyled, paint, png, shown, statistics, webm } from "./pictures.js";

// Ramps of a different level and contrast in each channel, none of which clips when normalized.
const CUT_OUT = paint((x, y) => (x < 40 ? [0, 0, 0, 0] : [10 + (x % 29), 60 + y, 200 + ((x + y) % 50), 255]));
const STYLE = paint((x, y) => [180 + (y % 40), 70 + (x % 50), 40 + (x % 20), 255]);

/** Waits until the page is idle with `text` in its status line, in that state. */
async function settled(page, text, state = "done") {
  const status = page.locator("#status:not([data-state=busy])");
  await status.waitFor();
  const line = await status.textContent();
  assert(line.includes(text), `the status line says: ${line}`);
  assert.equal(await status.getAttribute("data-state"), state);
}

async function pick(page, id, file, text, state) {
  await page.setInputFiles(id, file);
  await settled(page, text, state);
}

async function assertRestyles(page) {
  await pick(page, "#file", await png(page, "ramps.png", CUT_OUT), `ramps.png, ${WIDTH} × ${HEIGHT}`);
  await assertRestyled(page, CUT_OUT);
  await pick(page, "#style", await png(page, "style.png", STYLE), "in the colours of style.png");
  await assertRestyled(page, CUT_OUT, STYLE);
}

async function assertLive(page) {
  const first = String(await shown(page, "#after"));
  while (String(await shown(page, "#after")) === first) await page.waitForTimeout(50);
  const { deviation } = statistics(await shown(page, "#after"), 1);
  assert(deviation > 20, `the deviation is ${deviation}`);
}

function keepDevices() {
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (descriptor) {
    return (globalThis.device = await requestDevice.call(this, descriptor));
  };
}

async function screenshots(page, folder) {
  for (const [name, width, height] of [["phone", 390, 844], ["desktop", 1100, 640]]) {
    await page.setViewportSize({ width, height });
    assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), name);
    if (folder) await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
  }
}

async function testJobs(browser, check) {
  const page = await browser.open("index.html", keepDevices);
  await check("the sample is normalized at the start", async () => {
    await settled(page, "Sample");
    assert.match(await page.textContent("#adapter"), /^WebGPU on \S/);
    assert(Math.abs(statistics(await shown(page, "#after"), 0).mean - 127.5) < 2);
    await screenshots(page, process.env.SCREENSHOTS);
  });
  await check("a cut-out is normalized, and takes another picture's colours", () => assertRestyles(page));
  await check("a lost device is replaced, and the pictures stay", async () => {
    await page.evaluate(async () => {
      device.destroy();
      await device.lost;
      await new Promise((next) => setTimeout(next));
    });
    await settled(page, "ramps.png");
    await assertRestyled(page, CUT_OUT, STYLE);
    await page.click("#neutral");
    await settled(page, "ramps.png");
    await assertRestyled(page, CUT_OUT);
  });
  await check("files that cannot be used are named, as text", async () => {
    const notes = { name: "<b>notes.png", mimeType: "image/png", buffer: Buffer.from("no picture") };
    await pick(page, "#file", notes, "<b>notes.png is not a picture", "error");
    const empty = await png(page, "empty.png", paint(() => [0, 0, 0, 0]));
    await pick(page, "#style", empty, "wholly transparent", "error");
  });
  await check("the picker keeps the focus, and is ready for the same file", async () => {
    await page.focus("#file");
    await pick(page, "#file", await png(page, "again.png", STYLE), "again.png");
    assert.equal(await page.evaluate(() => document.activeElement.id), "file");
    assert.equal(await page.inputValue("#file"), "");
  });
  await check("an SVG is drawn, and a large photo says that it was scaled down", async () => {
    const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="32" height="16">
      <rect width="32" height="16" fill="#345"/><rect width="16" height="16" fill="#567"/>
      <foreignObject width="1" height="1"/></svg>`;
    const drawing = { name: "a.svg", mimeType: "image/svg+xml", buffer: Buffer.from(svg) };
    await pick(page, "#file", drawing, "32 × 16, drawn at 1024 × 512");
    assert(Math.abs(statistics(await shown(page, "#after"), 0).deviation - 51) < 1);
    const wide = await png(page, "wide.png", STYLE, [8192, 160]);
    await pick(page, "#file", wide, "8192 × 160, scaled down to 4096 × 80");
  });
  await check("a video is normalized as it plays", async () => {
    await pick(page, "#file", await webm(page, "bar.webm"), "bar.webm, 96 × 64");
    await assertLive(page);
  });
  await check("the camera is normalized until it is turned off", async () => {
    await page.click("#camera");
    await settled(page, "Camera");
    await assertLive(page);
    await page.click("#camera[aria-pressed=true]");
    await settled(page, "Sample");
  });
  await check("split and fused are timed beside a copy", async () => {
    await page.click("#time");
    await page.locator("#time[aria-disabled=false]").waitFor();
    const text = await page.textContent("#speeds");
    assert.match(text, /copy, µs.*split, copies.*fused, copies\n.*Nchw.*( +\d+\.\d+){4}\n/, text);
    await screenshots(page);
  });
  await page.close();
}

async function testStartUp(browser, check) {
  const never = () => (GPU.prototype.requestAdapter = () => new Promise(() => {}));
  const refuses = () => (GPUAdapter.prototype.requestDevice = () => Promise.reject(new Error("no")));
  const unnamed = () => delete GPUAdapter.prototype.info && delete GPUDevice.prototype.adapterInfo;
  const browsers = [
    ["without WebGPU", () => delete Navigator.prototype.gpu, "CPU, because WebGPU is not available"],
    ["that never answers", never, "CPU, because WebGPU did not answer"],
    ["that refuses a device", refuses, "CPU, because WebGPU did not start"],
    ["without adapter.info", unnamed, "WebGPU on an unnamed adapter"],
  ];
  for (const [name, prelude, engine] of browsers) {
    await check(`a browser ${name} runs pictures`, async () => {
      const page = await browser.open("index.html", prelude);
      await settled(page, "Sample");
      assert((await page.textContent("#adapter")).includes(engine), await page.textContent("#adapter"));
      await assertRestyles(page);
      await page.close();
    });
  }
  for (const [missing, text] of [["**/*.wasm", "scripts/build-web"], ["**/sources.js", "did not load"]]) {
    await check(`a page without ${missing} says so`, async () => {
      const page = await browser.open("index.html", undefined, missing);
      await settled(page, text, "error");
      assert(await page.isDisabled("#file"), "the picker is enabled");
      await page.close();
    });
  }
}

export async function testDemo(browser, check) {
  await testJobs(browser, check);
  await testStartUp(browser, check);
}
