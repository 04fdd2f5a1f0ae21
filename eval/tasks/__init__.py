"""Tasks: their files, data, templates and sampling."""
