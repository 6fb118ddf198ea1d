"""From a source to a published version."""
