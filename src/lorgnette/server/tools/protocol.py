"""The JSON of `tools` and `tool_choice` in a chat."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.server.fields import check_item_count
from lorgnette.server.responses import Json

_LONGEST_TOOL_NAME = 256
_MAX_TOOLS = 1 << 12  # This keeps validation cheap, whatever limits.tools says.


class Function(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str = Field(min_length=1, max_length=_LONGEST_TOOL_NAME)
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

    name: str = Field(max_length=_LONGEST_TOOL_NAME)


class NamedToolChoice(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["function"] = "function"
    function: FunctionName


ToolMode = Literal["none", "auto", "required"]


def check_only_functions(tools: object) -> object:
    """Runs before pydantic, which would only say of a built-in tool that it lacks a name."""
    check_item_count("tools", tools, _MAX_TOOLS)
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise InputError(
                f"The server has no tool of type {checks.show(tool['type'])}. "
                "Declare a function, and run its calls in the client.",
                "tools",
            )
    return tools


def check_choice_type(choice: object) -> object:
    """Runs before pydantic, which would only list the forms that it failed to match."""
    if isinstance(choice, dict) and choice.get("type", "function") != "function":
        raise InputError(
            f"tool_choice of type {checks.show(choice['type'])} is not supported. "
            "Send only the tools that may be called, or name one function.",
            "tool_choice",
        )
    return choice
