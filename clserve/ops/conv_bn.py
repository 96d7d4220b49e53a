"""Convolution, batch normalisation and activation as one layer."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from clserve.ops.activation import activate
from clserve.ops.batches import Batch, Specs
from clserve.ops.convolution import ForwardConvolution
from clserve.ops.fields import Flag, Real, RealArray
from clserve.ops.spec import FLOAT32, Spec


class ConvBN(ForwardConvolution):
    """`activation(gamma * (conv(x) - mean) / sqrt(var + eps) + beta)`.

    The statistics are the stored `mean` and `var`, or with `batch_stats=True` those of each batch.
    """

    gamma: RealArray = Field(default_factory=lambda: np.ones(()))
    beta: RealArray = Field(default_factory=lambda: np.zeros(()))
    mean: RealArray | None = None
    var: RealArray | None = None
    eps: Annotated[Real, Field(ge=0)] = 1e-5
    batch_stats: Flag = False
    training_outputs: Flag = False

    @field_validator("gamma", "beta", mode="before")
    @classmethod
    def _default_for_none(cls, value: object, info: ValidationInfo) -> object:
        return float(info.field_name == "gamma") if value is None else value  # as PyTorch's affine=False gives

    @model_validator(mode="after")
    def _check_statistics(self) -> Self:
        if self.batch_stats and (self.mean is not None or self.var is not None):
            raise ValueError("give either stored `mean` and `var`, or batch_stats=True, not both")
        if not self.batch_stats and (self.mean is None or self.var is None):
            raise ValueError("give both `mean` and `var`, or batch_stats=True")
        for field in ("gamma", "beta", "mean", "var"):
            values = getattr(self, field)
            if values is not None and values.shape not in ((), (self._out_channels,)):
                raise ValueError(
                    f"{field} must have shape ({self._out_channels},), one value for each output channel, "
                    f"got {values.shape}"
                )
        if self.var is not None and ((self.var < 0).any() or (self.eps == 0 and (self.var == 0).any())):
            raise ValueError("var must not be negative, and var + eps must be above zero")
        if not self.batch_stats:
            factor, offset = self._as_affine()
            peaks = np.abs(self.weight).max(axis=(1, 2, 3)) * np.abs(factor)
            if max(peaks.max(), np.abs([factor, offset]).max()) > np.finfo(np.float32).max:
                raise ValueError("the normalised weight or bias is past float32's range")
        return self

    def _per_channel(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values.astype(np.float64), (self._out_channels,))

    def _stored_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the inverse standard deviation of each channel, in float64."""
        assert self.mean is not None
        assert self.var is not None
        return self._per_channel(self.mean), 1 / np.sqrt(self._per_channel(self.var) + self.eps)

    def _as_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The bias and the stored statistics as one factor and one offset for each channel."""
        mean, inv_std = self._stored_statistics()
        factor = self._per_channel(self.gamma) * inv_std
        return factor, (self._offsets() - mean) * factor + self._per_channel(self.beta)

    def _keeps_rows_apart(self, rank: int) -> bool:
        return not (self.batch_stats or self.training_outputs)

    @property
    def _returns_dict(self) -> bool:
        return self.training_outputs

    def _infer(self, x: Spec) -> Specs:
        y = super()._infer(x)
        assert isinstance(y, Spec)
        if not self.training_outputs:
            return y
        statistic = Spec((self._out_channels,), FLOAT32)
        return {"output": y, "conv_output": y, "bn_output": y, "mean": statistic, "inv_std": statistic}

    def _reference(self, x: np.ndarray) -> Batch:
        sums = self._sums(x)
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.batch_stats:
                count = sums.size // self._out_channels
                mean = sums.sum(axis=(0, 2, 3)) / count
                variance = np.square(sums - mean[:, None, None]).sum(axis=(0, 2, 3)) / count
                inv_std = 1 / np.sqrt(variance + self.eps)
            else:
                mean, inv_std = self._stored_statistics()
            normalised = (sums - mean[:, None, None]) * inv_std[:, None, None]
        gamma, beta = (self._per_channel(values)[:, None, None] for values in (self.gamma, self.beta))
        y = activate(self.activation, normalised * gamma + beta)
        if not self.training_outputs:
            return y
        return {"output": y, "conv_output": sums, "bn_output": normalised, "mean": mean, "inv_std": inv_std}
