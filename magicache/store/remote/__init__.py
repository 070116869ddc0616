"""The shared tier. `tier` is the policy, `link` bounds its cost, and each backend only moves bytes."""
