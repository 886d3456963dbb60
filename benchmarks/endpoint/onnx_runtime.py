"""Serves an ONNX classifier in MLServer, as a real peer for the Open Inference Protocol.

pip install mlserver onnxruntime
ORT_DISABLE_TELEMETRY=1 MLSERVER_MODEL_URI=/path/resnet18.onnx mlserver start benchmarks/endpoint
"""

import os

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class OnnxModel(MLModel):
    """The graph in MLSERVER_MODEL_URI, whose input is called `images`."""

    async def load(self) -> bool:
        self._session = onnxruntime.InferenceSession(os.environ["MLSERVER_MODEL_URI"])
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        [logits] = self._session.run(None, {"images": NumpyCodec.decode_input(payload.inputs[0])})
        outputs = [NumpyCodec.encode_output("logits", logits)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
