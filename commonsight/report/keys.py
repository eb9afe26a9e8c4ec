"""The keys that identify images in the page's URLs. They are stable from run to run."""

import pandas as pd
from xxhash import xxh3_64_hexdigest

KEY_LENGTH = 12  # hexadecimal digits
KEY_COLUMNS = ["path", "digest", "duplicate_of"]  # the columns that `compute_image_keys` reads


def compute_image_keys(images: pd.DataFrame) -> pd.Series[str]:
    """Return a prefix of each image's digest, or of its path's hash if it is a duplicate or unreadable."""
    uses_path = images["duplicate_of"].notna() | images["digest"].isna()
    path_hashes = images["path"][uses_path].map(lambda path: xxh3_64_hexdigest(path.encode())).astype("str")
    return images["digest"].mask(uses_path, path_hashes).str[:KEY_LENGTH]
