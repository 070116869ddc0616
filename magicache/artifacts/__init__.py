"""What `capture/` and `replay/` share: the stored records, their pickles, and tuning results."""
