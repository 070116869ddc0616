"""Factors and fingerprints: what a compiled result depends on."""
