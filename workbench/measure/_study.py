"""What the configurations of a sweep share, and making and measuring one of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench._errors import WorkbenchError
from workbench.graph._model import Model
from workbench.measure._configuration import Configuration
from workbench.measure._inputs import Inputs
from workbench.measure._measurer import Measurer, counts_of
from workbench.measure._sized import sized_values, transposed, transposed_bytes
from workbench.measure._steps import Row
from workbench.runtime._feeds import Feeds


@dataclass(frozen=True)
class Study:
    model: Model
    inputs: Inputs
    calibration: Sequence[Feeds] | None
    seconds: float

    def measurer(self) -> Measurer:
        return Measurer(self.model, self.inputs)

    def make(self, configuration: Configuration) -> tuple[Model | None, Row]:
        model, results = self.model, []
        try:
            for call in configuration.calls(self.calibration is not None):
                results.append(call(model, self.calibration))
                model = results[-1].model
        except (WorkbenchError, MemoryError) as error:
            return None, {"reason": str(error) or "There was not enough memory."}
        moved = transposed_bytes(model, sized_values(model, self.inputs.sizes(model), transposed(model)))
        return model, counts_of(model, results) | {"transposed_bytes": moved}

    def measure(
        self, measurer: Measurer, model: Model | None, configuration: Configuration, steps: Sequence[str]
    ) -> Row:
        try:
            parts = measurer.measure(model, configuration, self.seconds, steps) if model else ()
            return {key: value for part in parts for key, value in part.items()}
        except WorkbenchError as error:
            return {"reason": str(error)}
