"""Encoders extract features from images. To add one, subclass `Encoder` and register it in ENCODERS."""

# The values of `--features`. Each class is imported on first use, to keep start-up fast.
ENCODERS = {
    "dino": "commonsight.vision.encoders.dino.encoder:Dino",
    "sift": "commonsight.vision.encoders.sift.encoder:Sift",
}
