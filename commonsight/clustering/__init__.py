"""Clustering of whole images: the neighbour graph, the category tree, the mixture, priors and naming.

A leaf is a small cluster of images, and a group is a cluster in one cut of the tree of leaves. A group is
either a category, which has a category number, or junk. The background is all the off-topic images.
"""
