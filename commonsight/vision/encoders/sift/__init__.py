"""The papers' features: detected regions with SIFT descriptors."""
