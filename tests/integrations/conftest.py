import pytest


@pytest.fixture
def orders(site, caplog):
    from tests.integrations.orders import Orders

    return Orders(site, caplog)
