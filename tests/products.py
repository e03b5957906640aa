"""Tiny satellite products in their providers' layouts."""

import json
from pathlib import Path

from affine import Affine
from helpers import UTM, make_imagery, write_raster

RESOLUTIONS = {"B01": 60, "B02": 10, "B03": 10, "B04": 10, "B05": 20, "B06": 20, "B07": 20, "B08": 10, "B8A": 20}
RESOLUTIONS |= {"B09": 60, "B10": 60, "B11": 20, "B12": 20}
WAVELENGTHS_NM = [443, 490, 560, 665, 705, 740, 783, 842, 865, 945, 1375, 1610, 2190]
JP2 = {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}


def make_sentinel_band(name, resolution, size=60):
    """`size` counts pixels of 10 m. The first 60 m of rows are fill."""
    step = resolution // 10
    block_means = make_imagery(size, size, 1, "uint16").reshape(1, size // step, step, -1, step).mean((2, 4))
    values = (
        (block_means // 1000 + 1).astype("uint8")
        if name == "SCL"
        else (block_means + 50 * list(RESOLUTIONS).index(name)).astype("uint16")
    )
    values[:, : 6 // step] = 0
    return values


def write_sentinel(directory, level="2A", offset=-1000, size=60):
    granule, files, quantity = f"GRANULE/L{level}_T33UUB/IMG_DATA", [], "BOA" if level == "2A" else "RADIO"
    copies = [(name, resolution) for name, resolution in RESOLUTIONS.items() if (name, level) != ("B10", "2A")]
    for name, resolution in [("B01", 20), ("B02", 20), *copies, ("SCL", 60), ("SCL", 20)] if level == "2A" else copies:
        files.append(
            f"{granule}/R{resolution}m/T33UUB_{name}_{resolution}m" if level == "2A" else f"{granule}/T33UUB_{name}"
        )
        transform = UTM["transform"] * Affine.scale(resolution / 10)
        write_raster(
            f"{directory}/{files[-1]}.jp2", make_sentinel_band(name, resolution, size), transform=transform, **JP2
        )
    offsets = "".join(f'<{quantity}_ADD_OFFSET band_id="{n}">{offset}</{quantity}_ADD_OFFSET>' for n in range(13))
    spectra = "".join(
        f'<Spectral_Information bandId="{index}"><Wavelength><MIN>{center - 20}</MIN><MAX>{center + 20}</MAX>'
        f"<CENTRAL>{center}</CENTRAL></Wavelength><Spectral_Response><STEP>5</STEP>"
        "<VALUES>0.01 0.1 0.5 0.9 1 0.9 0.5 0.1 0.01</VALUES></Spectral_Response></Spectral_Information>"
        for index, center in enumerate(WAVELENGTHS_NM)
    )
    quantification_tag = "BOA_QUANTIFICATION_VALUE" if level == "2A" else "QUANTIFICATION_VALUE"
    Path(directory, f"MTD_MSIL{level}.xml").write_text(
        f'<n1:Level-{level}_User_Product xmlns:n1="urn:psd"><n1:General_Info><Product_Info>'
        "<PRODUCT_START_TIME>2023-06-01T10:20:30.024Z</PRODUCT_START_TIME><Granule>"
        f"{''.join(f'<IMAGE_FILE>{file}</IMAGE_FILE>' for file in files)}</Granule></Product_Info>"
        f"<{quantification_tag}>10000</{quantification_tag}>{offsets if offset else ''}{spectra}</n1:General_Info>"
        f"</n1:Level-{level}_User_Product>"
    )
    write_raster(f"{directory}/HTML/banner.png", make_imagery(8, 8), driver="PNG", crs=None, transform=None)
    return Path(directory)


def write_landsat(directory, name="LC09_L1TP_001002", level=1, form="txt", size=30):
    """Collection 2. The pan band's first pixel has the same center as the others' first."""
    contents, scaling = {"PROCESSING_LEVEL": "L1TP" if level == 1 else "L2SP"}, {}
    bands = {str(n): f"B{n}" for n in range(1, 12)} if level == 1 else {"4": "SR_B4", "5": "SR_B5", "ST_B10": "ST_B10"}
    for key, band in bands.items():
        contents[f"FILE_NAME_BAND_{key}"], is_pan = f"{name}_{band}.TIF", band == "B8"
        transform = UTM["transform"] * (Affine(1.5, 0, 0.75, 0, 1.5, 0.75) if is_pan else Affine.scale(3))
        band_size = 2 * size - 1 if is_pan else size
        write_raster(
            f"{directory}/{name}_{band}.TIF",
            make_imagery(band_size, band_size, 1, "uint16"),
            transform=transform,
            nodata=0,
        )
        scaling |= {f"RADIANCE_MULT_BAND_{key}": "3.8E-04", f"RADIANCE_ADD_BAND_{key}": "0.1"}
        if key not in ("10", "11", "ST_B10"):
            scaling |= {f"REFLECTANCE_MULT_BAND_{key}": "2.0E-05", f"REFLECTANCE_ADD_BAND_{key}": "-0.1"}
    flags = (make_imagery(size, size, 1) > 150) * 21823 + 1
    contents["FILE_NAME_QUALITY_L1_PIXEL"] = f"{name}_QA_PIXEL.TIF"
    write_raster(
        f"{directory}/{name}_QA_PIXEL.TIF",
        flags.astype("uint16"),
        transform=UTM["transform"] * Affine.scale(3),
        nodata=1,
    )
    attributes = {"SPACECRAFT_ID": "LANDSAT_9", "SENSOR_ID": "OLI_TIRS", "DATE_ACQUIRED": "2023-06-01"}
    groups = {"PRODUCT_CONTENTS": contents, "IMAGE_ATTRIBUTES": attributes | {"SCENE_CENTER_TIME": "10:20:30.1Z"}}
    groups["LEVEL1_RADIOMETRIC_RESCALING"] = scaling
    if level == 2:
        groups["LEVEL1_PROCESSING_RECORD"] = {"FILE_NAME_BAND_8": "absent_B8.TIF"}
        groups["LEVEL2_PARAMETERS"] = {
            "TEMPERATURE_MULT_BAND_ST_B10": "0.00341802",
            "TEMPERATURE_ADD_BAND_ST_B10": "149.0",
        }
        for key in "45":
            groups["LEVEL2_PARAMETERS"] |= {
                f"REFLECTANCE_MULT_BAND_{key}": "2.75e-05",
                f"REFLECTANCE_ADD_BAND_{key}": "-0.2",
            }
    tree = {"LANDSAT_METADATA_FILE": groups}
    path = Path(directory, f"{name}_MTL.{form}")
    path.write_text({"txt": _format_odl, "xml": _format_xml, "json": json.dumps}[form](tree), newline="\r\n")
    return path


def _format_odl(tree):
    return "".join(
        f"GROUP = {key}\n{_format_odl(value)}END_GROUP = {key}\n"
        if isinstance(value, dict)
        else f'  {key} = "{value}"\n'
        for key, value in tree.items()
    )


def _format_xml(tree):
    return "".join(f"<{k}>{_format_xml(v) if isinstance(v, dict) else v}</{k}>" for k, v in tree.items())


def write_item(directory, base="./", version="1.0.0", **properties):
    """Sentinel-2 as a catalog of COGs has it: assets under common names, in no order, with a preview."""
    assets = {"visual": {"href": f"{base}TCI.tif", "type": "image/tiff", "eo:bands": [{"common_name": "red"}] * 3}}
    for key, name in {"swir16": "B11", "scl": "SCL", "red": "B04", "nir08": "B8A", "nir": "B08"}.items():
        resolution = RESOLUTIONS.get(name, 20)
        transform = UTM["transform"] * Affine.scale(resolution / 10)
        write_raster(f"{directory}/{name}.tif", make_sentinel_band(name, resolution), transform=transform)
        assets[key] = {"href": f"{base}{name}.tif", "type": "image/tiff; application=geotiff", "roles": ["data"]}
        if name != "SCL":
            wavelength = WAVELENGTHS_NM[list(RESOLUTIONS).index(name)] / 1000
            if version == "1.0.0":
                assets[key]["eo:bands"] = [{"name": key, "center_wavelength": wavelength}]
            else:
                assets[key] |= {
                    "bands": [{"eo:center_wavelength": wavelength}],
                    "raster:scale": 1e-4,
                    "raster:offset": -0.1,
                }
    properties |= {"datetime": "2023-06-01T10:20:30Z", "platform": "sentinel-2b", "s2:processing_baseline": "05.09"}
    item = {"type": "Feature", "stac_version": version, "id": "tile", "properties": properties, "assets": assets}
    Path(directory, "item.json").write_text(json.dumps(item))
    return Path(directory, "item.json")
