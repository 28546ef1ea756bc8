from tests.support.stores import db, kind, new_store  # noqa: F401
