"""Versioned JSON records: model cards, run configurations, checkpoint headers and dataset manifests."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from srcli.errors import SrcliError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from pydantic import TypeAdapter


@dataclass(frozen=True)
class RecordFormat[T: "DataclassInstance"]:
    """Serializes a dataclass as a JSON object whose `format` key holds a version number.

    Attributes:
        record_type: The dataclass. Its field names are the stored keys; a field added later needs a default.
        description: What error messages call the record, such as "model card".
        version: The version that `dump` writes, and the newest that `load` reads.
        migrations: For each version that defaults alone cannot upgrade, a function that converts its fields to
            those of the next version.
    """

    record_type: type[T]
    description: str
    version: int
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] = field(default_factory=dict)

    def dump(self, record: T) -> str:
        """Return `record` as JSON in the current version."""
        return json.dumps({"format": self.version, **asdict(record)}, indent=1)

    def load(self, text: str | bytes) -> T:
        """Return the record that the JSON `text` holds, migrated to the current version and validated.

        Raises:
            SrcliError: `text` is damaged, or its version is newer than `version`.
        """
        from pydantic import ValidationError

        try:
            fields = json.loads(text)
            stored_version = int(fields.pop("format"))
            if stored_version > self.version:
                raise SrcliError(
                    f"its {self.description} has format {stored_version} and this release reads up to {self.version}; "
                    "upgrade srcli"
                )
            for version, migrate in sorted(self.migrations.items()):
                if version >= stored_version:
                    fields = migrate(fields)
            return self._adapter.validate_python(fields, extra="forbid")
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
            raise SrcliError(f"its {self.description} is damaged ({cause})") from error
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise SrcliError(f"its {self.description} is damaged") from error

    @cached_property
    def _adapter(self) -> "TypeAdapter[T]":
        # Imported on first use, which keeps pydantic out of `import srcli`.
        from pydantic import TypeAdapter

        return TypeAdapter(self.record_type)
