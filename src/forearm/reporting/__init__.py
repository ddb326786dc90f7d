"""Rendering a run's results as HTML, Markdown and terminal text."""
