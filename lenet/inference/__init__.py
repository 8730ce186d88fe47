"""From pixels to probabilities, with torch or ONNX Runtime."""
