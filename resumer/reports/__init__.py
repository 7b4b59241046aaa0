"""Turn runs into tables, pages and metrics."""
