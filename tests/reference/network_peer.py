"""Run the H0DN collaboration's own package on its named variants."""

import configparser
import contextlib
import copy
import functools
import io
from importlib.resources import files

from scipy import linalg


class H0dnRunner:
    """Version 0.1.2, with its three crashes worked around through ``monkeypatch``."""

    def __init__(self, directory, monkeypatch):
        from h0_constrainer.h0_constrainer import data_loader, pipeline

        self._data_directory = directory
        self._monkeypatch = monkeypatch
        self._loader = data_loader
        self._pipeline = pipeline
        self._package_root = files("h0_constrainer")
        for file in (self._package_root / "data").iterdir():  # it asks for them in lower case
            (directory / file.name.lower()).symlink_to(file)
        monkeypatch.setattr(pipeline, "tf_v", "2m++", raising=False)  # used, but never set
        monkeypatch.setattr(linalg, "pinv", linalg.pinvh)  # its SVD may not converge, and is slower
        config = configparser.ConfigParser()
        config.read(self._package_root / "configs" / "variants.ini")
        self.variants = {title.split()[0]: dict(config[title]) for title in config.sections()[1:]}

    def write_settings(self, name, **changes):
        """Write the settings file of a variant with ``changes``, and return its path."""
        config = configparser.ConfigParser()
        config.read(self._package_root / "configs" / "base_variants_config.ini")
        config["DEFAULT"].update(self.variants[name], datadir=str(self._data_directory), **changes)
        path = self._data_directory / f"{name}.ini"
        with path.open("w") as file:
            config.write(file)
        return path

    def cache_readers(self):
        """Make each of the package's readers run once per file, and then return copies."""

        def memoise(read):
            cached = functools.cache(read)
            return lambda *args, **options: copy.deepcopy(cached(*args, **options))

        for name, read in list(vars(self._loader).items()):
            if name.startswith("load_") and name != "load_rung_file":  # which the others call
                self._monkeypatch.setattr(self._loader, name, memoise(read))

    def solve(self, path):
        """Return H0, its upper error, chi2 and the degrees of freedom."""
        pipeline = self._pipeline.H0DN_Pipeline()
        with contextlib.redirect_stdout(io.StringIO()):
            settings = pipeline.read_config(str(path))
            result = pipeline.solve(
                pipeline.build_equations(settings, pipeline.read_data(settings))
            )
        return [result[key] for key in ("h0_value", "h0_error", "chi2", "ndof")]
