"""The ladder as a likelihood for cosmological codes: Cobaya and CosmoSIS."""
