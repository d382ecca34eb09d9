"""The distance ladder as one labelled linear system, and the models of it."""
