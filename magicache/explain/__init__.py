"""Why something missed, as typed reasons, and the words for them. Imports no torch."""
