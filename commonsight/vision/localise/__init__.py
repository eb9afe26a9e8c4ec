"""Localise the objects in an image, given each patch's posterior P(object|d,w,r)."""
