"""The model families.

A family's file reads its config and lays out its images. Its tower and connector are in the same
file if they are short, and otherwise in one beside it whose name ends in `_vision`.
"""
