"""Read-only queries on a finished store: similar images, re-ranking, the review queue, correspondences."""
