"""The tiny configurations with which each family of language model is compared with transformers.

Each file in tests/models/families has a dict `VARIANTS`, from a name to a `model_type` and its settings.
"""

import runpy
from pathlib import Path

VARIANTS = {
    name: variant
    for path in sorted(Path(__file__).parent.glob("models/families/*.py"))
    for name, variant in runpy.run_path(path)["VARIANTS"].items()
}
FIRST_VARIANTS = list({model_type: name for name, (model_type, _) in reversed(VARIANTS.items())}.values())
"""The name of each `model_type`'s first variant, which the slower tests use alone."""
