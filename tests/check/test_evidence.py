"""Which of a server's models is checked."""

import pytest

from sgl_eagle.check.evidence import ServedModel, choose_model
from sgl_eagle.client.models import read_models
from sgl_eagle.common.errors import UsageError

BASE = {"id": "base", "owned_by": "vllm", "parent": None, "max_model_len": 4096}
OTHER = {"id": "other", "owned_by": "a gateway"}


def chosen(listing, wanted):
    return choose_model(read_models(listing), wanted)


def test_an_adapter_is_not_a_second_model():
    adapter = {"id": "adapter", "parent": "base"}
    assert chosen({"data": [adapter, BASE]}, None) == ServedModel("base", "vllm", 4096)


@pytest.mark.parametrize(("wanted", "cause"), [(None, "several models"), ("x", "no model x")])
def test_the_model_is_never_guessed(wanted, cause):
    with pytest.raises(UsageError, match=f"{cause}.*--model: base, other"):
        chosen({"data": [BASE, OTHER]}, wanted)


def test_a_named_model_is_picked():
    assert chosen({"data": [BASE, OTHER]}, "other") == ServedModel("other", None, None)
