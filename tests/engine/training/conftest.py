import pytest

from tests.engine.training.samples import LABELS


@pytest.fixture
def learner(tiny_model):
    """`learner(family, labels, **options)` gives a tiny checkpoint with a new head, ready to train."""
    from kshot.engine.training.transformer import Pretrained

    return lambda family="bert", labels=LABELS, **options: Pretrained(tiny_model(family), labels, "cpu", **options)
