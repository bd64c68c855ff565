import pytest

from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny


@pytest.fixture(scope="session")
def tokenizer(llama):
    return Tokenizer(llama)


@pytest.fixture(scope="session")
def base_tokenizer(tmp_path_factory):
    """Has no chat template."""
    return Tokenizer(tiny.save_tokenizer(tmp_path_factory.mktemp("base"), template=None))
