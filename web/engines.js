// Opens what does the work: WebGPU if it answers, and else the CPU. Both have `style` and `draw`.

import { Refusal, pixelsOf } from "./sources.js";

const PATIENCE_MS = 10_000;

export async function loadLibrary() {
  try {
    const library = await import("./pkg/gpunorm_demo.js");
    await library.default();
    return library;
  } catch {
    throw new Refusal("The WebAssembly module did not load. In a clone, run scripts/build-web first.");
  }
}

async function openGpu(library, canvas, onLost) {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Refusal("WebGPU is not available here");
  // wgpu reads both, and some browsers lack them.
  const blank = { value: { vendor: "", architecture: "", device: "", description: "" } };
  if (!("info" in adapter)) Object.defineProperty(GPUAdapter.prototype, "info", blank);
  if (!("adapterInfo" in GPUDevice.prototype)) {
    Object.defineProperty(GPUDevice.prototype, "adapterInfo", blank);
  }
  // wgpu passes on only the description, which browsers tend to leave empty.
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = description || `${vendor} ${architecture}`.trim() || "an unnamed adapter";
  const engine = await library.GpuEngine.open(canvas, onLost);
  return {
    name: `WebGPU on ${name}${isFallbackAdapter ? " (software)" : ""}`,
    style: (picture) => engine.style(picture),
    draw: (frame, isCut) => new Promise((done) => engine.draw(frame, isCut, done)),
    speeds: () => engine.speeds(),
  };
}

export function openCpu(library, canvas, reason) {
  const engine = new library.CpuEngine();
  return {
    name: `On the CPU, because ${reason}.`,
    style: (picture) => engine.style(picture && pixelsOf(picture).data, picture?.width, picture?.height),
    async draw(frame, isCut) {
      const { data, width, height } = pixelsOf(frame);
      const result = new ImageData(engine.draw(data, width, height, isCut), width);
      Object.assign(canvas, { width, height }).getContext("2d").putImageData(result, 0, 0);
    },
  };
}

/** `newCanvas` gives one that has no context yet. */
export async function openBest(library, newCanvas, onLost) {
  const silence = new Refusal("WebGPU did not answer");
  const timeout = new Promise((_, reject) => setTimeout(reject, PATIENCE_MS, silence));
  try {
    return await Promise.race([openGpu(library, newCanvas(), onLost), timeout]);
  } catch (error) {
    return openCpu(library, newCanvas(), error instanceof Refusal ? error.message : "WebGPU did not start");
  }
}
