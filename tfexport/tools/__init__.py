"""`diff`, `inspect` and the web app."""
