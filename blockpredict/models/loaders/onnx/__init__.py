"""Loading ONNX files, which onnxruntime runs."""
