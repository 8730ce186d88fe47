"""Weights, ONNX files, their metadata, and migrations from earlier formats."""
