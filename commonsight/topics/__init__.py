"""The papers' topic models over image patches: EM, sensors and object poses. Arrays in, arrays out.

Docstrings cite two papers, which docs/papers.md describes:

- "the reward paper" introduces the reward from correspondences, and the baselines A1, A2 and A3.
- "the RTSI paper" introduces RTSI-pLSA, and compares it with TSI-pLSA.

Their symbols are d (image), w (visual word), r (a sensor's reading), z (topic), p (pose) and x (template
cell). Their background topic is called the scenery topic here, because "background" means the off-topic
images.
"""
