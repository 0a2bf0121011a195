"""ONNX Runtime, on the CPU or through its WebGPU provider."""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import onnxruntime as ort

from ..cases import Case
from ..outcome import MissingError, UnsupportedError
from ..tensors import Array
from .onnx_chain import Chain
from .serve import Load

WEBGPU_OPTIONS = {
    "enableGraphCapture": "1",
    "preferredLayout": "NCHW",
    "validationMode": "disabled",
    "powerPreference": "high-performance",
}


class OrtLayer:
    def __init__(
        self, gpus: list[Any], threads: int, case: Case, values: Array, parameters: Array
    ) -> None:
        self._gpus, self._threads = gpus, threads
        self._case, self._values, self._parameters = case, values, parameters
        self.settings = ["standard"]
        self.description = f"onnxruntime {ort.__version__}"
        if gpus:
            if case.layer == "batch-training":
                raise UnsupportedError("its WebGPU provider does not train")
            self.description += f", WebGPU provider {version('onnxruntime-ep-webgpu')}"
            if case.layout == "nhwc":
                self.settings.append("contrib" if case.layer == "group" else "nhwc")

    def _session(self, chain: Chain) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        if self._gpus:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            options.add_provider_for_devices(self._gpus, WEBGPU_OPTIONS)
        # The transposes between two links would cancel, and leave an NCHW chain.
        disabled = ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
        return ort.InferenceSession(
            chain.serialize(), options, disabled_optimizers=disabled, enable_fallback=False
        )

    def _bind(self, setting: str, links: int, repeats: int) -> tuple[Callable[[], None], Any]:
        """What runs a chain on tensors that stay on the device, and its output."""
        chain = Chain(self._case, self._parameters, setting, links)
        session, values = self._session(chain), self._values
        source, output, fence = (
            session.create_ortvalue_from_shape_and_type(
                shape, values.dtype, "webgpu" if self._gpus else "cpu"
            )
            for shape in (values.shape, values.shape, (4,))
        )
        source.update_inplace(values)
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", source)
        binding.bind_ortvalue_output(chain.output, output)

        def run() -> None:
            for _ in range(repeats):
                session.run_with_iobinding(binding)
            # The queue runs in order, so reading back any tensor waits for the chain.
            self._read(fence)

        return run, output

    def _read(self, tensor: Any) -> Array:
        if not self._gpus:
            return np.array(tensor.numpy())
        host: Array = np.empty(tensor.shape(), self._values.dtype)
        ort.copy_tensors([tensor], [ort.OrtValue.ortvalue_from_numpy(host)])
        return host

    def once(self, setting: str) -> Array:
        run, output = self._bind(setting, 1, 1)
        run()
        return self._read(output)

    def prepare(self, setting: str, calls: int) -> Callable[[], object]:
        # The CPU computes some f16 layers in f32, and a chain would convert only at its ends.
        if not self._gpus and self._case.dtype == "f16":
            return self._bind(setting, 1, calls)[0]
        return self._bind(setting, calls, 1)[0]


def start(name: str, device: str, threads: int) -> Load:
    gpus = []
    if name == "ort-webgpu":
        import onnxruntime_ep_webgpu as provider

        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        ort.register_execution_provider_library("webgpu", provider.get_library_path())
        gpus = [each for each in ort.get_ep_devices() if each.ep_name == provider.get_ep_name()]
        if not gpus:
            raise MissingError("the WebGPU provider found no device")
    return partial(OrtLayer, gpus[:1], threads)
