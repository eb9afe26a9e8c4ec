"""The user's corrections: their log, and what they do to the tables."""
