"""A Django project with a PostgreSQL schema for each tenant."""
