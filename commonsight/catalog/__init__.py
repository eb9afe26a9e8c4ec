"""The table of images: its stored partitions, diff, removals, moves, category assignment and ranks."""
