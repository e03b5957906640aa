"""Guided sharpening: injects the detail of higher-resolution bands into the low-resolution bands of a scene."""
