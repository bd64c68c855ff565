import pytest

from meshwright.data.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(llama):
    return Tokenizer(llama)
