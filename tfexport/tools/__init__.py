"""These tools look into tokenizers and models: `compare`, `diff`, `inspect` and the web app."""
