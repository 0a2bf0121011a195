// Uses the demo page as a visitor would.

import assert from "node:assert/strict";

const [WIDTH, HEIGHT] = [203, 151];

/** Waits until the page is idle with `text` in its status line, and returns that line's state. */
async function settled(page, text) {
  const status = page.locator("#status:not([data-state=busy])");
  await status.waitFor();
  const line = await status.textContent();
  assert(line.includes(text), `the status line says: ${line}`);
  return status.getAttribute("data-state");
}

function pixels(page, id) {
  return page.locator(id).evaluate((canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Array.from(data);
  });
}

function statistics(rgba, channel) {
  const values = rgba.filter((_, index) => index % 4 === channel);
  const average = (of) => values.reduce((sum, value) => sum + of(value), 0) / values.length;
  const mean = average((value) => value);
  return { mean, deviation: Math.sqrt(average((value) => (value - mean) ** 2)) };
}

/** Ramps of a different level and contrast in each channel, none of which clips when normalized. */
async function makePng(page) {
  const rgba = Array.from({ length: WIDTH * HEIGHT }, (_, index) => {
    const [x, y] = [index % WIDTH, Math.floor(index / WIDTH)];
    return [10 + (x % 29), 60 + y, 200 + ((x + y) % 50), 255];
  }).flat();
  const url = await page.evaluate(
    ({ rgba, width, height }) => {
      const canvas = Object.assign(document.createElement("canvas"), { width, height });
      const image = new ImageData(Uint8ClampedArray.from(rgba), width);
      canvas.getContext("2d").putImageData(image, 0, 0);
      return canvas.toDataURL("image/png");
    },
    { rgba, width: WIDTH, height: HEIGHT },
  );
  return { rgba, buffer: Buffer.from(url.split(",")[1], "base64") };
}

export async function testDemo(browser, check) {
  const page = await browser.open("index.html");
  const pick = (name, buffer) => page.setInputFiles("#file", { name, mimeType: "image/png", buffer });

  await check("the sample is normalized at the start", async () => {
    assert.equal(await settled(page, "Sample"), "done");
    assert.match(await page.textContent("#status"), /\d ms/);
    assert.match(await page.textContent("#adapter"), /^Adapter: \S/);
    if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
  });

  await check("a file that is no image is named, as text", async () => {
    await pick("<b>notes.png", Buffer.from("no picture"));
    assert.equal(await settled(page, "<b>notes.png is not an image"), "error");
  });

  await check("a picked PNG is normalized", async () => {
    const { rgba, buffer } = await makePng(page);
    await pick("ramps.png", buffer);
    assert.equal(await settled(page, `ramps.png, ${WIDTH} × ${HEIGHT}`), "done");
    const [before, after] = [await pixels(page, "#before"), await pixels(page, "#after")];
    assert(rgba.every((byte, index) => byte === before[index]), "before is not the file");
    assert.deepEqual(statistics(after, 3), { mean: 255, deviation: 0 });
    for (const channel of [0, 1, 2]) {
      const [given, got] = [rgba, after].map((image) => statistics(image, channel));
      const miss = Math.max(Math.abs(got.mean - 128), Math.abs(got.deviation - 50));
      assert(miss < 0.5, `channel ${channel} has ${JSON.stringify(got)}`);
      // Shuffled pixels would have the right statistics too.
      for (let index = channel; index < rgba.length; index += 4) {
        const want = 128 + (50 * (rgba[index] - given.mean)) / given.deviation;
        assert(Math.abs(after[index] - want) < 0.51, `byte ${index} is not ${want}`);
      }
    }
  });
  await page.close();

  await check("a browser without WebGPU is told so", async () => {
    const page = await browser.open("index.html", () => delete Navigator.prototype.gpu);
    assert.equal(await settled(page, "WebGPU is not available"), "error");
    assert(await page.isDisabled("#file"), "the picker is enabled");
    await page.close();
  });
}
