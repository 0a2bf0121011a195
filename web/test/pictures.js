// Makes files for the demo's test, and checks what the page shows.

import assert from "node:assert/strict";

export const [WIDTH, HEIGHT] = [203, 151];

/** The bytes of a picture, from each pixel's coordinates. */
export function paint(pixel) {
  return Array.from({ length: WIDTH * HEIGHT }, (_, index) =>
    pixel(index % WIDTH, Math.floor(index / WIDTH)),
  ).flat();
}

/** A file to pick. Beyond the given bytes, a larger picture is transparent. */
export async function png(page, name, rgba, [width, height] = [WIDTH, HEIGHT]) {
  const url = await page.evaluate(
    ({ rgba, columns, size }) => {
      const canvas = Object.assign(document.createElement("canvas"), size);
      canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(rgba), columns), 0, 0);
      return canvas.toDataURL("image/png");
    },
    { rgba, columns: WIDTH, size: { width, height } },
  );
  return { name, mimeType: "image/png", buffer: Buffer.from(url.split(",")[1], "base64") };
}

/** A second of a dim bar that moves. */
export async function webm(page, name) {
  const bytes = await page.evaluate(async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 96, height: 64 });
    const [pen, recorder] = [canvas.getContext("2d"), new MediaRecorder(canvas.captureStream())];
    recorder.start();
    for (let x = 0; x < 48; x += 3) {
      Object.assign(pen, { fillStyle: "#456" }).fillRect(0, 0, 96, 64);
      Object.assign(pen, { fillStyle: "#678" }).fillRect(x, 0, 48, 64);
      await new Promise((next) => setTimeout(next, 60));
    }
    recorder.stop();
    const { data } = await new Promise((done) => (recorder.ondataavailable = done));
    return [...(await data.bytes())];
  });
  return { name, mimeType: "video/webm", buffer: Buffer.from(bytes) };
}

export async function shown(page, id) {
  const bytes = await page.locator(id).evaluate(async (canvas) => {
    // Once a WebGPU canvas is on the screen, drawing from it gives nothing.
    const image = await createImageBitmap(await new Promise((done) => canvas.toBlob(done)));
    const pen = new OffscreenCanvas(image.width, image.height).getContext("2d");
    pen.drawImage(image, 0, 0);
    return new Uint8Array(pen.getImageData(0, 0, image.width, image.height).data).toBase64();
  });
  return [...Buffer.from(bytes, "base64")];
}

/** Of the pixels that are not transparent. */
export function statistics(rgba, channel) {
  const values = rgba.filter((_, index) => index % 4 === channel && rgba[index | 3] > 0);
  const average = (of) => values.reduce((sum, value) => sum + of(value), 0) / values.length;
  const mean = average((value) => value);
  return { mean, deviation: Math.sqrt(average((value) => (value - mean) ** 2)) };
}

/** Fails unless "after" is `rgba` in the colours of `style`, or else in neutral ones. */
export async function assertRestyled(page, rgba, style) {
  const after = await shown(page, "#after");
  assert.equal(after.length, rgba.length);
  const epsilon = 1e-5 * 255 ** 2;
  for (const channel of [0, 1, 2]) {
    const given = statistics(rgba, channel);
    const wanted = style ? statistics(style, channel) : { mean: 127.5, deviation: 51 };
    const gain = Math.sqrt((wanted.deviation ** 2 + epsilon) / (given.deviation ** 2 + epsilon));
    for (let index = channel; index < rgba.length; index += 4) {
      assert.equal(after[index | 3], rgba[index | 3], "alpha changed");
      const want = wanted.mean + gain * (rgba[index] - given.mean);
      const isRight = rgba[index | 3] === 0 || Math.abs(after[index] - want) < 0.51;
      if (!isRight) assert.fail(`byte ${index} is ${after[index]}, not ${want}`);
    }
  }
}
