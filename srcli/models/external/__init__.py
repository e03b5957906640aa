"""External models: ONNX files, the architectures that spandrel supports, and a user's own module."""
