"""JSON objects that other programs wrote, with the keys that moeplan needs."""

from typing import Any

from pydantic import ConfigDict, model_validator

from costmodel.specs import Spec
from moeplan.files.keys import fold_keys


class Record(Spec):
    """An object from another program's JSON, in which null and blank text count as absent."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, raw: object) -> dict[str, Any]:
        fields = fold_keys(raw, "a metric", cls.model_fields)
        return {key: value for key, value in fields.items() if value not in (None, "")}
