"Ingredients of a from-scratch recipe that the library does not have, as callbacks for the ablation."

from fastai.callback.core import CancelEpochException

from fasthugs.lm import Callback, TokenAccumulation
from fasthugs.train.schedule import run_fraction


class BatchRamp(Callback):
    "Steps of one batch at first, growing evenly to `most` batches at the end."

    run_valid = False

    def __init__(self, most: int) -> None:
        self.most = most

    def after_step(self) -> None:
        self.learn.find_cb(TokenAccumulation).batches = min(1 + int(run_fraction(self.learn) * self.most), self.most)


class ShortRowsFirst(Callback):
    "Rows of at most `length` tokens for the first `share` of the run, with as many tokens in a batch."

    run_valid = False

    def __init__(self, length: int, share: float) -> None:
        self.length, self.share = length, share

    def before_fit(self) -> None:
        self.usual, self.dls.train.asked_seq_len = self.dls.train.asked_seq_len, self.length

    def before_batch(self) -> None:
        if self.dls.train.asked_seq_len != self.usual and run_fraction(self.learn) >= self.share:
            self.dls.train.asked_seq_len = self.usual
            raise CancelEpochException


class FallingMaskRate(Callback):
    "From 30% down to 15%, evenly over the run."

    run_valid = False

    def after_step(self) -> None:
        self.learn.dls.train.mask_rate = 0.3 - 0.15 * run_fraction(self.learn)
