import pytest

from optfactory import registry


@pytest.fixture(autouse=True, scope="module")
def forget_registrations():
    """What one file registers must not show in another's listings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", dict(registry._registered))
        yield
