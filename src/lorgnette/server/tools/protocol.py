"""The JSON of `tools` and `tool_choice` in a chat."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lorgnette.server.responses import Json

LONGEST_TOOL_NAME = 256


class Function(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str = Field(min_length=1, max_length=LONGEST_TOOL_NAME)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_the_model_sees_it(self) -> Json:
        """`strict` is for the grammar, and no model was trained on it."""
        described = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {key: value for key, value in described.items() if value is not None}


class Tool(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str


class NamedToolChoice(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["function"] = "function"
    function: FunctionName


ToolMode = Literal["none", "auto", "required"]
