import { sampleImage } from "./sample.js";

/** Larger images are scaled down: each pixel takes 16 bytes as floats, and canvases have limits. */
const MAX_SIDE = 4096;

const [picker, status, before, after, adapterLine] = ["file", "status", "before", "after", "adapter"]
  .map((id) => document.getElementById(id));

function report(state, text) {
  status.dataset.state = state;
  status.textContent = text;
}

/** Draws an image as "before", empties "after", and returns the pixels. */
function showBefore(image) {
  const zoom = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * zoom));
  for (const canvas of [before, after]) Object.assign(canvas, { width, height });
  const pen = before.getContext("2d", { willReadFrequently: true });
  pen.drawImage(image, 0, 0, width, height);
  return pen.getImageData(0, 0, width, height);
}

async function showAfter(normalizer, name, { data, width, height }) {
  const timed = async () => {
    const start = performance.now();
    const pixels = await normalizer.normalize(data, width, height);
    return { pixels, time: `${(performance.now() - start).toFixed(1)} ms` };
  };
  // The first run may compile shaders, so it says little about the ones that follow.
  const first = await timed();
  after.getContext("2d").putImageData(new ImageData(first.pixels, width, height), 0, 0);
  const second = await timed();
  const times = `${second.time} with upload and read-back (first run: ${first.time})`;
  report("done", `${name}, ${width} × ${height}: ${times}`);
}

async function openNormalizer() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new Error(
      "WebGPU is not available. It needs a browser that supports it on this system, " +
        "and a page from HTTPS or localhost.",
    );
  }
  // wgpu passes on only the description, which browsers tend to leave empty.
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = description || `${vendor} ${architecture}`.trim() || "unnamed";
  adapterLine.textContent = `Adapter: ${name}${isFallbackAdapter ? " (software)" : ""}`;

  const { default: init, Normalizer } = await import("./pkg/gpunorm_demo.js");
  await init();
  return Normalizer.open();
}

async function showFile(normalizer, file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const pixels = showBefore(image);
  image.close();
  await showAfter(normalizer, file.name, pixels);
}

/** Runs one job at a time, so that "before" and "after" always belong together. */
async function whileBusy(job) {
  picker.disabled = true;
  report("busy", "Normalizing…");
  await job().catch((error) => report("error", error.message));
  picker.disabled = false;
}

try {
  const sample = showBefore(sampleImage());
  const normalizer = await openNormalizer();
  picker.addEventListener("change", () => {
    const [file] = picker.files;
    if (file) whileBusy(() => showFile(normalizer, file));
  });
  await whileBusy(() => showAfter(normalizer, "Sample", sample));
} catch (error) {
  report("error", error.message);
}
