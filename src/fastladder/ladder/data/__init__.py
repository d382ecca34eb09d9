"""What was measured: the ``Ladder``, with the meaning of its rows and parameters."""
