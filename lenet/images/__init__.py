"""From image files to the pixels that a network reads."""
