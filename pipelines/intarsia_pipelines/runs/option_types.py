"""The values that the options of several pipelines take."""

from typing import Annotated

from pydantic import Field

from intarsia.settings.images import PAGE_RANGES

Count = Annotated[int, Field(ge=1, le=2**31)]
Dpi = Annotated[int, Field(ge=1, le=2**16)]
PageRanges = Annotated[str, Field(pattern=f"^({PAGE_RANGES.pattern})?$")]
