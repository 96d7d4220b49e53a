"""The pool: Ray actors, the dispatcher that feeds them, and metrics."""
