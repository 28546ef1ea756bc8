import os
import tempfile

from tests.support.serving import isolated, provider, session  # noqa: F401

# DSPy reads these when it is imported: no cache folder in the home directory, and no price list.
_DSPY_FOLDER = tempfile.TemporaryDirectory(prefix="dspy-")
os.environ["DSPY_CACHEDIR"] = _DSPY_FOLDER.name
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
