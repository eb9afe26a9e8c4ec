"""Image decoding, features, correspondences, boxes and masks. No module here reads or writes a store."""
