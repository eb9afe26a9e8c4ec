"""SigLIP 2, which embeds images and texts in one vector space."""
