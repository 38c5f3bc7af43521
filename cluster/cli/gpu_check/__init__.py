"""`seriatim check-gpu`: checks and times the GPU path on seeded random weights at real shapes.

It imports neither Ray nor anything of the API, so it also runs from a checkout that is not installed.
"""
