"""One convolution's integers, given the steps of what it reads and writes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.compress.quantize._activations import Quantiser
from workbench.compress.quantize._sites import Site
from workbench.compress.quantize._weights import Grid, rounded
from workbench.graph._layers import WORD
from workbench.graph._nodes import constant, operand
from workbench.graph._quantisation import words_together

_MOST_COMPENSATED = 2400  # weights of a channel. The time grows with their cube
_LIKENESS = 0.7  # the correlation that neighbouring pixels are taken to have
_LARGEST_BIAS = 2**29  # in steps. The sums need the rest of int32


@dataclass(frozen=True)
class Numbers:
    weight: np.ndarray  # int8, in the node's own layout
    scales: np.ndarray
    bias: np.ndarray  # int32
    bias_scales: np.ndarray
    meant: np.ndarray  # what the weight stands for, without the factors, as [output, input, tap]


class Convolution:
    def __init__(self, site: Site) -> None:
        assert site.layer is not None
        self.site, self._layer, self._groups = site, site.layer, site.node.attributes.get_int("group", 1)
        rows = site.layer.weight.evaluate().swapaxes(0, site.layer.output_axis)
        self.weight = rows.reshape(*rows.shape[:2], -1)  # [output, input, tap]
        bias = constant(operand(site.node, 2))
        self._bias = bias.evaluate() if bias else np.zeros(len(rows), np.float32)
        if not np.isfinite(self.weight).all() or not np.isfinite(self._bias).all():
            raise WorkbenchError(f"The weight of '{site.name}' holds NaN or infinity, so it cannot be quantised.")

    @property
    def by_group(self) -> np.ndarray:
        return self.weight.reshape(self._groups, -1, *self.weight.shape[1:])

    def laid_out(self, rows: np.ndarray) -> np.ndarray:
        shape, axis = self._layer.weight.shape, self._layer.output_axis
        return np.ascontiguousarray(rows.reshape(*rows.shape[:2], *shape[2:]).swapaxes(0, axis))

    def rounded(self, before: Quantiser, after: np.ndarray | None, rows: np.ndarray, offset: np.ndarray) -> Numbers:
        """`after` are the factors of its result, and `rows` are samples of its input's pixels, which rounding will
        move by a mean `offset`."""
        assert before.scale is not None
        (outputs, inputs, taps), ones = self.weight.shape, np.ones(rows.shape[1], np.float32)
        after = np.ones(outputs, np.float32) if after is None else after
        factors = after[:, None, None] / self._for_each(ones if before.factors is None else before.factors)
        matrix = (self.weight * factors).swapaxes(1, 2).reshape(outputs, -1)  # a word is of neighbouring channels

        # Where a pixel has no whole pairs of channels, runtimes pair the weights in different ways.
        in_pairs, any_pairs = self.site.kind != "depthwise", inputs % 2 or inputs <= WORD
        least = np.abs(self._bias * after) / (float(before.scale) * _LARGEST_BIAS)
        least = np.maximum(least, np.abs(matrix).max(1) / 64 * (in_pairs and any_pairs))
        words = words_together(inputs, is_window=True) if taps > 1 and not self._layer.output_axis else 1
        grid = Grid(ir.DataType.INT8, None, self.site.scheme.scales == "channel", in_pairs * words)
        weight = rounded(matrix, grid, self._moments(before, rows), least)
        numbers = weight.numbers.reshape(outputs, -1, inputs).swapaxes(1, 2)
        stored = numbers * weight.scales[..., None]

        # Rounding moves the mean of each result, which the bias can put right (Nagel et al., 2019).
        mean = rows.mean(0, dtype=float)
        wanted = (self.weight * self._for_each(mean)).sum((1, 2)) * after
        got = (stored * self._for_each(before.smoothed(mean + offset))).sum((1, 2))
        scales = weight.scales.reshape(-1 if len(weight.scales) == outputs and weight.grid.per_channel else ())
        bias = (self._bias * after + (wanted - got) * self._share_of_taps) / (scales * before.scale).astype(float)
        bias = np.clip(np.rint(bias), -2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(np.int32)
        return Numbers(self.laid_out(numbers), scales, bias, scales * before.scale, stored / factors)

    def _moments(self, before: Quantiser, rows: np.ndarray) -> np.ndarray | None:
        """Of a window, by tap and channel: those of the channels, times a likeness that fades with distance."""
        _, inputs, taps = self.weight.shape
        if taps * inputs > _MOST_COMPENSATED or (taps > 1 and self._layer.output_axis):
            return None
        channels = np.eye(inputs)
        if self._groups == 1:
            steps = before.smoothed(rows - rows.mean(0)) / before.scale
            seen = steps.T @ steps / len(steps)
            # Few rows show chance likenesses.
            doubt = (seen.diagonal() + seen.diagonal().mean()) * inputs / len(steps) / 2
            channels = seen + np.diag(doubt + 1 / 12)
        places = np.indices(self._layer.weight.shape[2:]).reshape(-1, taps)
        return np.kron(_LIKENESS ** np.linalg.norm(places[:, :, None] - places[:, None], axis=0), channels)

    @property
    def _share_of_taps(self) -> float:
        """That reach each result."""
        return 1 / np.prod(self.site.node.attributes.get_ints("strides", [1])) if self._layer.output_axis else 1

    def _for_each(self, of_inputs: np.ndarray) -> np.ndarray:
        """From a number for each input channel, one for each weight."""
        return of_inputs.reshape(self._groups, -1, 1).repeat(len(self.weight) // self._groups, 0)
