"""The user's folders for Shoal's own files. They may not exist yet."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what Shoal can make again: kernels, calibrations and copies of weights."""
    if chosen := os.environ.get("SHOAL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("shoal")


def config_folder() -> Path:
    import platformdirs

    return platformdirs.user_config_path("shoal")
