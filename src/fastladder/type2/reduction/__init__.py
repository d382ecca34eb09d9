"""The reduction of spectra and light curves to the table that is fitted."""
