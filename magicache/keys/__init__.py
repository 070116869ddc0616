"""The factors of a key: what a compiled result depends on that is known before tracing."""
