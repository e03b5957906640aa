"""The examples in docs/qgis.md. The Processing script runs against a mock of QGIS, and calls the real command."""

import re
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from helpers import COMMAND, ROOT, make_imagery, read_raster, write_raster

SCRIPT, *NOTEBOOK_CELLS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "qgis.md").read_text(), re.DOTALL)


def test_the_processing_script_runs_the_command_outside_the_environment_of_qgis(monkeypatch):
    qgis, instance, popen = MagicMock(QgsProcessingException=RuntimeError), MagicMock(), subprocess.Popen
    qgis.alg.return_value = qgis.alg.input.return_value = lambda function: function
    for module in ("qgis", "qgis.core", "qgis.processing"):
        monkeypatch.setitem(sys.modules, module, qgis)
    monkeypatch.setenv("PYTHONHOME", "qgis")
    monkeypatch.setattr(subprocess, "Popen", lambda words, **kw: popen([*COMMAND, *words[1:], "--dry-run"], **kw))
    instance.parameterAsRasterLayer().source.return_value = str(write_raster("in.tif", make_imagery(8, 8)))
    instance.parameterAsOutputLayer.return_value, instance.parameterAsDouble.return_value = "out.tif", 2.0
    exec(SCRIPT, namespace := {})
    arguments = None, MagicMock(isCanceled=lambda: False), None
    assert namespace["upscale"](instance, {}, *arguments) == {"OUTPUT": "out.tif"}
    instance.parameterAsDouble.return_value = 0.0
    with pytest.raises(RuntimeError, match="--scale"):
        namespace["upscale"](instance, {}, *arguments)


def test_the_notebook_cells_run():
    pytest.importorskip("rioxarray")
    write_raster("scene.tif", make_imagery(12, 12, 3, "uint16"))
    exec("\n".join(NOTEBOOK_CELLS), {})
    assert read_raster("upscaled.tif").shape == (3, 48, 48)
