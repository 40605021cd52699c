"""`SDEModule`: the LightningModule that `hs.fit` trains, and that a user's own Trainer can."""

from hybridsde.api import pipeline
from hybridsde.api.fit import Fit
from hybridsde.api.lightning import ResultModule


class SDEModule(ResultModule):
    """A model of `hs.fit` as a LightningModule.

        data = hs.SDEDataModule(series, batch_size=64)
        module = hs.SDEModule.from_data(data, model="hybrid", physics=physics)
        pl.Trainer(max_steps=500).fit(module, data)
        fit = module.to_fit()

    It takes the options of `hs.fit`, less `trainer`, `out` and `overwrite`; `model` is `hybrid` unless given. Made
    without data, it is prepared when a trainer brings an `SDEDataModule`.

    Attributes:
        sde: the model in training, a torch module that `torchsde.sdeint` can integrate.
        averaged, best: its running average, and the average that validation has kept.
    """

    def to_fit(self) -> Fit:
        """Make a `Fit` of the best model so far. It is a copy, which further training leaves as it is."""
        if self._series is None:
            return Fit(self._saved_result())
        result = self.result()
        pipeline.issue_warnings(result)
        return Fit(result)
