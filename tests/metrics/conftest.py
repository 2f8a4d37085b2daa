import pytest


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn.metrics", reason="Needs scikit-learn.")


@pytest.fixture
def torchmetrics():
    return pytest.importorskip("torchmetrics.functional", reason="Needs torchmetrics.")
