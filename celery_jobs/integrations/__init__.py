"""Django and SQLAlchemy. `publish.transactions` loads each once the program has imported it."""
