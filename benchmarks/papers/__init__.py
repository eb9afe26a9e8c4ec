"""The two papers' experiments, through the product's own commands. docs/papers.md has the figures."""
