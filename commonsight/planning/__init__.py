"""What a run does and what it produced: its context, its plans, its stages' results and its manifest."""
