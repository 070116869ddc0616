"""Describe calls, so that they can be compiled elsewhere: by a child in the background, or by a later build."""
