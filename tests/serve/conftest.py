import pytest

from tests.helpers import free_port


@pytest.fixture(scope="package")
def address(shared):
    """Of one Serve for all these tests, on the shared Ray."""
    from ray import serve

    from raypar.serve.runner import start

    shared.ray()
    start("127.0.0.1", port := free_port())
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()
