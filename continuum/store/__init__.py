"""The SQLite file and the folder of tensors beside it. Importing this loads SQLAlchemy."""
