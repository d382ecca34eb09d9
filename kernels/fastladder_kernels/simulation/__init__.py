"""Mock data, and statistics of them."""
