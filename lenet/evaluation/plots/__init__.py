"""The plots. Each `draw_` entry point returns the bytes of a PNG file."""
