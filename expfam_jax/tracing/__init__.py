"""A user's function as a program: a jaxpr with a fingerprint, and its constants as arguments."""
