from tests.support.fixtures import leaves_nothing_behind, path  # noqa: F401
