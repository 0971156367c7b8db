import os
import shutil

import pytest

from plait.configs.errors import UserError
from plait.formats.loading import open_model


def missing(reason):
    """CI has every peer, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def llama_server():
    found = shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))
    return found or missing("llama.cpp's llama-server is neither in $LLAMA_CPP_BIN nor on the PATH")


@pytest.fixture(scope="session")
def smollm():
    try:
        return open_model("HuggingFaceTB/SmolLM2-135M")
    except UserError as error:
        missing(str(error))
