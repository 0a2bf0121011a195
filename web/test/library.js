// Puts the library's shaders through the browser's compiler, and its layers against f64.

import assert from "node:assert/strict";

async function load(browser) {
  const page = await browser.open("test/index.html");
  await page.evaluate(async () => {
    globalThis.wasm = await import("./pkg/gpunorm_checks.js");
    await wasm.default();
  });
  return page;
}

export async function testShaders(browser, check) {
  const page = await load(browser);
  const names = await page.evaluate(async () => {
    const adapter = await navigator.gpu?.requestAdapter();
    if (!adapter) throw new Error("the browser has no WebGPU adapter");
    globalThis.device = await adapter.requestDevice();
    globalThis.shaders = wasm.shaders();
    return shaders.map((shader) => shader.name);
  });
  assert(names.length > 0, "no shader is listed");

  const compile = (shader) =>
    page.evaluate(async (shader) => {
      const code = typeof shader === "string" ? shader : shaders[shader].source;
      const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
      const lines = code.split("\n");
      return messages
        .filter(({ type }) => type === "error")
        .map(({ message, lineNum }) => `${message}\n${lineNum}: ${lines[lineNum - 1]}`)
        .join("\n");
    }, shader);

  for (const [index, name] of names.entries()) {
    await check(name, async () => {
      const errors = await compile(index);
      assert(!errors, errors);
    });
  }
  // This comes last because a device that was lost on the way finds no fault with anything.
  await check("the compiler rejects a wrong shader", async () => {
    assert(await compile("const wrong: u32 = 1.5;"), "it was accepted");
  });
  await page.close();
}

export async function testLayers(browser, check) {
  const page = await load(browser);
  const names = await page.evaluate(async () => {
    globalThis.suite = await wasm.Suite.open();
    return suite.names();
  });
  for (const [index, name] of names.entries()) {
    await check(name, () => page.evaluate((index) => suite.run(index), index));
  }
  await check("the tuner times its candidates", async () => {
    const micros = await page.evaluate(async () => [...(await suite.tune())]);
    assert(micros.length > 0 && micros.every((time) => time > 0), `${micros}`);
  });
  await page.close();
}
