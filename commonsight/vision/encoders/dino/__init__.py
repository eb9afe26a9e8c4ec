"""Patch features from DINOv2 with registers."""
