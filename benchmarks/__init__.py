"""Scripts that measure quality and speed, and that generate the data shipped with the encoders."""
