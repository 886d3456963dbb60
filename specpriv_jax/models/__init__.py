"""Encoders and task models, with the pretrained networks and the ONNX that they stand on."""
