"""Running the net with OpenVINO, from a file that was converted beforehand. It needs no torch."""

import functools
import os
import threading
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from benchmarks.contestants.assignment import Assignment

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


class Executor:
    """Compiles the net for each shape of input, since static shapes are faster."""

    def __init__(self, task: Assignment, at_once: int = 1) -> None:
        """`at_once` threads will call it, and share the cores."""
        self._core, self._task, self._lock = ov.Core(), task, threading.Lock()
        self._settings = {
            # Unless it is told, it takes bfloat16 wherever the CPU has that.
            "INFERENCE_PRECISION_HINT": _PRECISIONS[task.precision],
            "NUM_STREAMS": at_once,
            "INFERENCE_NUM_THREADS": int(os.environ.get("OMP_NUM_THREADS", "0")),  # as torch does
        }
        self._compiled = functools.cache(self._compile)
        self._request = functools.cache(
            lambda _thread, *form: self._compiled(*form).create_infer_request()
        )
        # Its Python bindings can deadlock if two threads make the first call at once.
        value = ops.parameter([1], np.uint8)
        idle = self._core.compile_model(ov.Model(ops.relu(value), [value]), "CPU", self._settings)
        _infer(idle.create_infer_request(), np.zeros(1, np.uint8))

    def probabilities(self, windows: Any) -> Any:
        """Take and return a torch tensor."""
        return windows.new_tensor(self._run(windows.contiguous().numpy()))

    def predict(self, raw: np.ndarray) -> np.ndarray:
        """Run the net on uint8 z, y, x, and return uint8 c, z, y, x."""
        # A smaller tile at the volume's end would be compiled anew, and get memory of its own.
        missing = np.subtract(self._task.input_shape, raw.shape)
        values = self._run(np.pad(raw, [(0, n) for n in missing])[None, None])[0]
        return values[:, *map(slice, self._task.tile - missing)].copy()

    def _run(self, values: np.ndarray) -> np.ndarray:
        with self._lock:
            request = self._request(threading.get_ident(), values.shape, values.dtype == np.uint8)
        return _infer(request, values)

    def _compile(self, shape: tuple[int, ...], in_bytes: bool) -> ov.CompiledModel:
        model = self._core.read_model(self._task.onnx_net)
        model.reshape(list(shape))
        if in_bytes:
            steps = ov.preprocess.PrePostProcessor(model)
            steps.input().tensor().set_element_type(ov.Type.u8)
            steps.input().preprocess().convert_element_type(ov.Type.f32).scale(255)
            steps.output().postprocess().custom(
                lambda x: ops.round(ops.multiply(x, np.float32(255)), "half_to_even").output(0)
            ).convert_element_type(ov.Type.u8)
            model = steps.build()
        compiled = self._core.compile_model(model, "CPU", self._settings)
        wanted = self._settings["INFERENCE_PRECISION_HINT"]
        if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise RuntimeError(f"OpenVINO runs in {used} on this CPU, and not in {wanted}.")
        return compiled


def _infer(request: ov.InferRequest, values: np.ndarray) -> np.ndarray:
    return request.infer(values, share_inputs=True, share_outputs=True)[0]
