"""Correspondences between images, and the rewards that they give to patches."""
