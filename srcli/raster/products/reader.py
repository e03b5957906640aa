"""Opens a product's assets as one stack."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
from rasterio.enums import ColorInterp

from srcli.errors import Message, Parameter, SrcliError, prefix_errors
from srcli.raster.band_names import resolve_band_names
from srcli.raster.data import RasterData, can_represent
from srcli.raster.env import NotFoundError
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import get_file_name
from srcli.raster.products.base import Asset, Product, merge_band_metadata, merge_tags
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.gdal import GdalReader
from srcli.raster.readers.stack import StackMember, StackReader
from srcli.raster.sampling import sample_windows
from srcli.raster.vsi import file_exists
from srcli.raster.windows import Window

MIN_MEDIAN_OFFSET_FRACTION = 0.2
"""A band whose median is below this fraction of its negative offset (reflectance -0.02) is reported."""


class ProductReader(StackReader):
    """Reads the assets of `product` as one stack. The band names in `options` may be any of their aliases.

    Raises:
        SrcliError: A requested band is missing, since omitting it would silently renumber the others.
    """

    def __init__(self, product: Product, options: ReadOptions) -> None:
        # A number counts all listed bands, missing ones included.
        listed = [band for asset in product.assets for band in _add_aliases(asset)]
        numbered = [replace(band, aliases=(str(number), *band.aliases)) for number, band in enumerate(listed, 1)]
        bands, class_bands = (resolve_band_names(numbered, names) for names in (options.bands, options.class_bands))

        def is_requested(asset: Asset) -> bool:
            return any(band.description in bands for band in asset.bands)

        assets = [asset for asset in product.assets if not asset.is_optional or is_requested(asset)]
        with ExitStack() as exit_stack:
            self._product, self._asset_readers, missing = product, list[_AssetReader](), []
            for asset in assets:
                if reader := _open_asset(asset, product, options):
                    self._asset_readers.append(exit_stack.enter_context(reader))
                else:
                    missing.append(asset)
            required = [asset for asset in missing if (is_requested(asset) if bands else not asset.is_categorical)]
            if required or not self._asset_readers:
                present = ",".join(reader.asset.name for reader in self._asset_readers)
                alternative = Message(", or pass ", Parameter("bands", present)) if present else ""
                raise SrcliError(f"lacks {', '.join(a.name for a in required or missing)}; download them", alternative)
            members = [StackMember(get_file_name(reader.asset.path), reader) for reader in self._asset_readers]
            super().__init__(members, replace(options, bands=bands, class_bands=class_bands))
            self.files.append(product.metadata_path)
            self.missing_bands = tuple(asset.name for asset in missing if not (bands and asset.is_categorical))
            # Otherwise sampling would fill GDAL's default cache with large blocks.
            self.configure_cache()
            exit_stack.pop_all()

    def list_warnings(self) -> list[str]:
        """Return the product's warnings, and one if a catalog's offset makes a band negative. This reads a sample."""
        warnings = list(self._product.warnings)
        used = sorted({self._band_sources[index][0] for index in self._requested_indexes})
        readers = [self._asset_readers[index] for index in used if self._product.is_from_catalog]
        if negative := [reader for reader in readers if reader.is_negative_after_offset()]:
            names, offset = ", ".join(r.asset.name for r in negative), negative[0].stored_metadata.bands[0].offset
            warnings.append(
                f"the item's offset {offset:g} makes {names} negative, so it is probably subtracted from the files "
                "already; if so, set it to 0 in the item, or run gdal_edit -offset 0 on the output"
            )
        return warnings


class _AssetReader(GdalReader):
    """Reads `asset`, with the metadata of `product` merged into the file's. Of `options`, `bands` is ignored."""

    def __init__(self, asset: Asset, product: Product, options: ReadOptions) -> None:
        # A mask's data type may be narrower than the bands', for which the user's nodata value is meant.
        super().__init__(asset.path, ReadOptions(nodata=None if asset.is_categorical else options.nodata))
        self.asset, stored = asset, self.stored_metadata
        declared = [
            value if value is not None and can_represent(stored.dtype, value) else None for value in asset.nodata
        ]
        self._band_nodata = dict(enumerate(declared)) if len(set(map(str, declared))) > 1 else {}
        nodata = None if self._band_nodata else next(iter(declared), None)
        has_default = asset.default_nodata is not None and stored.dtype.kind == "u"
        if has_default and asset.is_categorical:
            # QA_PIXEL declares its fill flag, 1, as nodata. It keeps its values, and takes the bands' nodata value.
            nodata, stored = asset.default_nodata, replace(stored, nodata=None)
        elif has_default and nodata is None and not (self._band_nodata or stored.declares_validity):
            nodata = asset.default_nodata
        if options.nodata is not None and can_represent(stored.dtype, options.nodata):
            nodata = options.nodata
        self.options = ReadOptions(nodata=None if nodata is None else float(nodata), labels=options.labels)
        has_nodata = nodata is not None or stored.nodata is not None
        is_fully_specified = len(asset.bands) == len(stored.bands) and has_nodata and asset.bands[0].tags.get("IMAGERY")
        self.needs_detection = not (is_fully_specified or asset.is_categorical)
        self.stored_metadata = replace(
            stored,
            bands=_merge_asset_bands(stored, asset),
            band_nodata=tuple(v for v in self._band_nodata.values() if v is not None) or stored.band_nodata,
            tags=merge_tags(stored.tags, product.tags),
        )

    def is_negative_after_offset(self) -> bool:
        """Return whether the first band is spectral, and its negative offset leaves implausible physical values."""
        band = self.stored_metadata.bands[0]
        if not self.asset.is_spectral or band.offset >= 0:
            return False
        # One window clears nearly every band, at the cost of one block.
        for count in (1, 16):
            windows = sample_windows(self.read, self.stored_metadata.window, 128, count, aligned=True)
            stored = np.concatenate([np.empty(0), *(pixels.data[0][pixels.full_mask[0]] for _, pixels in windows)])
            values = stored * band.scale + band.offset
            if not values.size or (values.max() >= 0 and np.median(values) > MIN_MEDIAN_OFFSET_FRACTION * band.offset):
                return False
        return True

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        pixels = super()._read_stored(window, bands)
        if not self._band_nodata:
            return pixels
        nodata = np.array([self._band_nodata.get(band) for band in bands], float)
        return pixels.invalidate(pixels.data == nodata[:, None, None])


def _open_asset(asset: Asset, product: Product, options: ReadOptions) -> _AssetReader | None:
    """Return a reader for `asset`, or None if its file is missing."""
    if file_exists(asset.path) is not False:
        with suppress(NotFoundError), prefix_errors(get_file_name(asset.path)):
            return _AssetReader(asset, product, options)
    return None


def _add_aliases(asset: Asset) -> tuple[Band, ...]:
    """Return the bands of `asset`. Its aliases name a band only if it has just one."""
    return (replace(asset.bands[0], aliases=asset.aliases),) if len(asset.bands) == 1 else asset.bands


def _merge_asset_bands(stored: RasterMetadata, asset: Asset) -> tuple[Band, ...]:
    """Return the file's bands, overridden by what the metadata states, and completed by the mission's defaults."""
    declared_bands = _add_aliases(asset)
    if len(asset.bands) == 1 < len(stored.bands):
        # An asset without a list of bands has one set of properties for all of them.
        shared = replace(asset.bands[0], color_interp=ColorInterp.undefined, tags={})
        names = (band.description or f"{asset.name}_{number}" for number, band in enumerate(stored.bands, 1))
        declared_bands = tuple(replace(shared, description=name) for name in names)
    bands = list(stored.bands)
    for index, (band, declared) in enumerate(zip(stored.bands, declared_bands, strict=False)):
        if asset.has_scaling and band.color_interp != ColorInterp.alpha:
            band = replace(band, scale=declared.scale, offset=declared.offset)
        elif (band.scale, band.offset) == (1, 0) and stored.dtype.name in ("uint16", "int16"):
            band = replace(band, scale=asset.default_scaling[0], offset=asset.default_scaling[1])
        bands[index] = merge_band_metadata(band, declared)
    return tuple(bands)
