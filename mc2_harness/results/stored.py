"""The base of every model in a run's files."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    # JSON has no NaN or infinity, and a wrong element is often one of them.
    model_config = ConfigDict(ser_json_inf_nan="strings")
