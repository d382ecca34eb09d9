"""Read FITS and CDS tables with Astropy, such that a non-numeric cell affects only its column."""

from pathlib import Path
from typing import Any

import numpy as np
lazy from astropy.io import ascii, fits
lazy from astropy.table import Table

from fastladder.tables.numbers import is_number
from fastladder.tables.sizes import require_memory, validate_gzip_size, validate_table_size

_MISSING_CELLS = ("", "-", "--", "---", "----", "...")


def read_cds_table(content: str, table_name: str, readme: Path | None) -> Any:
    """Return a CDS table, whose description is in ``content`` or under its name in ``readme``."""
    reader = ascii.get_reader(ascii.Cds, readme=readme and str(readme))
    reader.data.table_name = table_name
    reader.data.fill_values = [(cell, "0") for cell in _MISSING_CELLS]
    # With no declared type, a column that is not all numbers is read as text.
    reader.header.col_type_map = reader.header.col_type_map | dict.fromkeys("efi", ascii.NoType)
    return reader.read(content)


def _read_ascii_extension(hdu: Any) -> Any:
    records = np.asarray(hdu.data)  # the cells as they are stored
    content = {}
    for column in hdu.columns:
        cells = np.strings.strip(records[column.name].astype(str))
        missing_mask = np.isin(cells, (*_MISSING_CELLS, str(column.null).strip()))
        if not column.format.startswith("A") and all(map(is_number, cells[~missing_mask].tolist())):
            records[column.name][missing_mask] = b"0"
            cells = hdu.data[column.name]
        content[column.name] = np.ma.array(cells, mask=missing_mask)
    return Table(content, units={column.name: column.unit for column in hdu.columns if column.unit})


def read_fits_table(path: Path, extension: str | int | None) -> Any:
    """Return the table in ``extension``, or the only table, if it is within the size limits."""
    validate_gzip_size(path)
    with fits.open(path, memmap=False, character_as_bytes=True) as hdus:
        tables = [hdu for hdu in hdus if isinstance(hdu, fits.TableHDU | fits.BinTableHDU)]
        if extension is not None and len(tables) > 1:
            tables = [hdus[extension]]
        if len(tables) == 1:
            validate_table_size(path, tables[0].header.get("NAXIS2", 0), 0)
            require_memory(path, 6 * tables[0].size)
            if isinstance(tables[0], fits.TableHDU):
                return _read_ascii_extension(tables[0])
        return Table.read(hdus, format="fits", hdu=extension)
