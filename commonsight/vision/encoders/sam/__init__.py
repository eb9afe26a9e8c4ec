"""Masks from SAM 2.1, which was trained with labelled masks."""
