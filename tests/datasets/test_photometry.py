"""Light curves given as fluxes, or dated by the calendar."""

import numpy as np
import pytest

import fastladder as fl


@pytest.fixture
def load_curve(tmp_path):
    """A function that loads a directory with the given light curve, and returns its supernova."""
    (tmp_path / "s.dat").write_text("4001 2\n4002 3\n4003 4\n")
    (tmp_path / "spectra.csv").write_text("name,date,file,frame\nA,2020-06-25,s.dat,observer\n")
    (tmp_path / "supernovae.csv").write_text(
        "name,heliocentric_redshift,explosion,explosion_error,modulus,modulus_error\n"
        "A,0,2020-05-31,1,30.5,0.1\n"
    )

    def load_directory(content, settings=""):
        (tmp_path / "curve").write_text(content)
        (tmp_path / "type2.toml").write_text(f'[photometry]\nfile = "curve"\n{settings}')
        return fl.load_type2_folder(tmp_path)[0]

    return load_directory


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize(
    "dates",
    [
        ("2020-06-20 12:00:00", "2020-06-25 06:00:00"),
        ("2020-06-20T12:00:00.0Z", "2020-06-25T08:00+02:00"),
        ("2020-06-20.5", "2020/06/25.25"),
        ("2020 Jun 20.5", "2020 June 25.25"),
        ("20.06.2020 12:00", "25.06.2020 06:00"),
        ("6/20/2020 12:00", "6/25/2020 6:00"),
        ("20-Jun-2020 12:00", "25 Jun 2020 06:00"),
        ("20200620.5", "20200625.25"),
        ("2459021.0", "2459025.75"),
    ],
)
def test_photometry_accepts_calendar_dates(load_curve, dates, separator):
    rows = [
        ("Obs-date", "mag", "error", "filter"),
        *((date, "14.6", "0.02", "V") for date in dates),
    ]
    supernova = load_curve("\n".join(map(separator.join, rows)))
    np.testing.assert_allclose(supernova.photometry["mjd"], [59020.5, 59025.25], rtol=0, atol=1e-8)
    assert (supernova.explosion.mjd, supernova.spectra[0].mjd) == (59000, 59025)


def test_photometry_joins_date_and_time_columns(load_curve):
    supernova = load_curve("date,time,band,mag,error\n2020-06-20,12:00,V,14.6,0.02\n")
    assert list(supernova.photometry["mjd"]) == [59020.5]


@pytest.mark.parametrize(
    ("headings", "cells", "settings"),
    [
        ("flux,fluxerr,zp,magsys", "1000,10,23.9,ab", ""),
        ("flux,error", "1000,10", "fill.zero_point = 23.9"),
        ("flux (mJy),flux_err (uJy)", "1,10", ""),
        ("uJy,duJy", "1000,10", ""),
        ("FLUXCAL,FLUXCALERR", "27542.287,275.42287", ""),
        ("m,counts,sd,zp", "9,1000,10,23.9", 'columns = { flux = "counts", flux_error = "sd" }'),
    ],
)
def test_photometry_converts_detected_fluxes(load_curve, headings, cells, settings):
    undetected_cells = (
        cells.replace("1000,", "-5,").replace("1,10", "0.02,10").replace("27542", "9")
    )
    content = f"mjd,band,{headings}\n59020,V,{cells}\n59021,V,{undetected_cells}\n"
    points = load_curve(content, settings).photometry
    expected = [[59020, 23.9 - 2.5 * 3, 0.010857]]
    np.testing.assert_allclose(points[["mjd", "magnitude", "magnitude_error"]], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("date,band,mag,error\n01/02/2020,V,14,0.1\n", "row 2.*day or the month first"),
        ("date,band,mag,error\n2020-02-01,V,14,0.1\n2020-02-31,V,14,0.1", "row 3.*not a date"),
        ("date,band,mag,error\n44002,V,14,0.1\n", "row 2.*serial date"),
        ("mjd,band,flux,fluxerr\n59020,V,1000,10\n", "zero_point = 23.9"),
        ("mjd,band,flux,fluxerr,zp\n59020,V,1000,10,-99\n", "row 2.*check the zero point"),
        (
            "mjd,band,flux,fluxerr,zp,zpsys\n59020,I,1000,10,25,ab\n59021,I,1000,10,25,Vega\n",
            "band I mixes the magnitude systems AB, VEGA",
        ),
    ],
)
def test_ambiguous_photometry_raises(load_curve, content, message):
    with pytest.raises(fl.InputError, match=message):
        load_curve(content)
