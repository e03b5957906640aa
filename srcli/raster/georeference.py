"""The mapping from pixel coordinates to map coordinates, in every form that GDAL supports."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.rpc import RPC


@dataclass(frozen=True)
class Georeference:
    """A raster's georeferencing. It is false if the raster has none.

    Attributes:
        crs: The CRS of `transform` or `gcps`.
        transform: The affine transform from (column, row) to (x, y).
        gcps: Ground control points, for a raster with no transform.
        rpcs: Rational polynomial coefficients.
        geolocation: A swath's GEOLOCATION metadata domain, which names its coordinate arrays.
        epoch: The coordinate epoch of a dynamic CRS, as a decimal year.
    """

    crs: CRS | None = None
    transform: Affine | None = None
    gcps: tuple[GroundControlPoint, ...] = ()
    rpcs: RPC | None = None
    geolocation: dict[str, str] = field(default_factory=dict)
    epoch: str | None = None

    @classmethod
    def from_dataset(cls, dataset: DatasetReader) -> "Georeference":
        """Return the CRS, transform or GCPs, and RPCs of `dataset`."""
        # GDAL reports a missing transform as the identity, which would look like a real one once scaled.
        if not dataset.transform.is_identity:
            return cls(dataset.crs, dataset.transform, rpcs=dataset.rpcs)
        gcps, gcp_crs = dataset.gcps
        return cls(gcp_crs or dataset.crs, gcps=tuple(gcps), rpcs=dataset.rpcs)

    def __bool__(self) -> bool:
        return bool(self.crs or self.transform is not None or self.gcps or self.rpcs or self.geolocation)

    def crop_and_scale(self, row: float, column: float, scale_y: Fraction, scale_x: Fraction) -> "Georeference":
        """Return the georeference of a cropped and resampled grid.

        Args:
            row: The row of this grid at which the new one starts.
            column: The column at which it starts.
            scale_y: New rows per row of this grid.
            scale_x: New columns per column of this grid.
        """
        transform, rpcs = self.transform, self.rpcs
        if transform is not None:
            a, b, c, d, e, f = transform[:6]
            x, y = c + a * column + b * row, f + d * column + e * row
            a, b, d, e = map(_divide_exactly, (a, b, d, e), (scale_x, scale_y) * 2)
            transform = Affine(a, b, x, d, e, y)
        if rpcs:
            terms = rpcs.to_dict()
            for axis, start, factor in (("line", row, scale_y), ("samp", column, scale_x)):
                # RPCs have their origin at the first pixel's center; the other forms have it at the pixel's corner.
                terms[f"{axis}_off"] = (terms[f"{axis}_off"] + 0.5 - start) * factor - 0.5
                terms[f"{axis}_scale"] *= factor
            rpcs = RPC(**terms)
        gcps = tuple(
            GroundControlPoint((p.row - row) * scale_y, (p.col - column) * scale_x, p.x, p.y, p.z, p.id, p.info)
            for p in self.gcps
        )
        geolocation = dict(self.geolocation)
        for axis, start, factor in (("LINE", row, scale_y), ("PIXEL", column, scale_x)) if geolocation else ():
            geolocation[f"{axis}_OFFSET"] = str((float(geolocation.get(f"{axis}_OFFSET", 0)) - start) * factor)
            geolocation[f"{axis}_STEP"] = str(float(geolocation.get(f"{axis}_STEP", 1)) * factor)
        return replace(self, transform=transform, gcps=gcps, rpcs=rpcs, geolocation=geolocation)

    def to_creation_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that make `rasterio.open` write this georeference."""
        if self.gcps:
            return {"gcps": list(self.gcps), "crs": self.crs or CRS(), "rpcs": self.rpcs}
        return {"transform": self.transform, "crs": self.crs, "rpcs": self.rpcs}


def to_decimal_fraction(number: float) -> Fraction:
    """Return the exact value of the decimal representation of `number`, so that 0.3 / 0.1 is 3."""
    return Fraction(str(number))


def _divide_exactly(length: float, factor: Fraction) -> float:
    return float(to_decimal_fraction(length) / factor)
