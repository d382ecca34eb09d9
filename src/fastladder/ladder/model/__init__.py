"""What is assumed of a ladder: noise, selection, priors, and the likelihood they give."""
