"""Labelled data sets: reading the labels that users supply, and writing exports.

`formats/` has one module for each format, with its reader and its writer. `labels.py` is the entry point
for reading, and `exports.py` for writing. `output/` decides which files an export may create or replace.
"""
