"""Scoring a store against known labels and boxes."""
