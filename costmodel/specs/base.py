"""The base of every spec: frozen, closed to unknown keys, and validated once at the edge."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from costmodel.errors import InputError, unknown


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: Mapping[str, Any], where: str) -> Self:
        """Validate `data`, which came from `where`, or raise an InputError that names each faulty key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(f"{where}: {cls.explain(error)}") from None

    @classmethod
    def explain(cls, error: ValidationError) -> str:
        faults = []
        for fault in error.errors()[:5]:
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
                faults.append(str(unknown("key", key, cls.model_fields)))
            elif fault["type"] == "missing":
                faults.append(f"{key} is missing.")
            elif fault["type"] == "value_error":
                faults.append(str(fault["ctx"]["error"]))
            else:
                faults.append(f"{key} is {fault['input']!r:.60}: {fault['msg'].removeprefix('Input ')}.")
        return " ".join(faults)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
