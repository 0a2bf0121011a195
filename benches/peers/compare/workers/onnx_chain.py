"""ONNX models that apply one layer several times in a row."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ..cases import EPS, Case
from ..tensors import Array

NHWC_DOMAIN, CONTRIB_DOMAIN = "com.ms.internal.nhwc", "com.microsoft"
OPERATORS = {
    "instance": ("InstanceNormalization", ("scale", "bias")),
    "batch": ("BatchNormalization", ("scale", "bias", "mean", "var")),
    "batch-training": ("BatchNormalization", ("scale", "bias", "mean", "var")),
    "layer": ("LayerNormalization", ("scale", "bias")),
    "rms": ("RMSNormalization", ("scale",)),
}


class Chain:
    """The setting `standard` uses ONNX's own operators, between transposes for NHWC.

    `nhwc` and `contrib` use ONNX Runtime's own channels-last operators.
    """

    def __init__(self, case: Case, parameters: Array, setting: str, length: int) -> None:
        self._case, self._setting, self._dtype = case, setting, parameters.dtype
        self._nodes: list[object] = []
        self._last, self._used = "x", set[str]()
        along = (-1,) + (1,) * (len(case.shape) - 2)
        self._constants = dict(zip(("scale", "bias", "mean", "var"), parameters, strict=True)) | {
            "plane_scale": parameters[0].reshape(along),
            "plane_bias": parameters[1].reshape(along),
            "ones": np.ones(case.groups, self._dtype),
            "zeros": np.zeros(case.groups, self._dtype),
            "grouped": np.array([case.shape[0], case.groups, -1], np.int64),
            "ungrouped": np.array(case.shape, np.int64),
        }
        transposed = case.layout == "nhwc" and setting == "standard"
        for _ in range(length):
            if transposed:
                self._add("Transpose", perm=case.logical_axes)
            self._layer()
            if transposed:
                self._add("Transpose", perm=case.memory_axes)
        self.output = self._last

    def _add(self, operator: str, *inputs: str, extra: int = 0, **attributes: object) -> str:
        outputs = [f"t{len(self._nodes)}_{index}" for index in range(1 + extra)]
        self._nodes.append(helper.make_node(operator, [self._last, *inputs], outputs, **attributes))
        self._used.update(inputs)
        self._last = outputs[0]
        return self._last

    def _layer(self) -> None:
        case = self._case
        if self._setting == "contrib":
            options: dict[str, Any] = {"groups": case.groups, "activation": int(case.silu)}
            self._add("GroupNorm", "scale", "bias", domain=CONTRIB_DOMAIN, epsilon=EPS, **options)
            return
        if case.layer == "group":
            # As PyTorch exports it.
            self._add("Reshape", "grouped")
            self._add("InstanceNormalization", "ones", "zeros", epsilon=EPS)
            self._add("Reshape", "ungrouped")
            self._add("Mul", "plane_scale")
            self._add("Add", "plane_bias")
        else:
            operator, inputs = OPERATORS[case.layer]
            domain = NHWC_DOMAIN if self._setting == "nhwc" else None
            options = {"extra": 2, "training_mode": 1} if case.layer == "batch-training" else {}
            self._add(operator, *inputs, domain=domain, epsilon=EPS, **options)
        if case.silu:
            normalized = self._last
            self._add("Sigmoid")
            self._add("Mul", normalized)

    def serialize(self) -> bytes:
        element, shape = helper.np_dtype_to_tensor_dtype(self._dtype), self._case.memory_shape
        ends = [[helper.make_tensor_value_info(end, element, shape)] for end in ("x", self.output)]
        constants = [
            numpy_helper.from_array(value, name)
            for name, value in self._constants.items()
            if name in self._used
        ]
        graph = helper.make_graph(self._nodes, "chain", *ends, constants)
        versions = {"": 23 if self._case.layer == "rms" else 21, NHWC_DOMAIN: 21, CONTRIB_DOMAIN: 1}
        opsets = [helper.make_opsetid(*version) for version in versions.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())
