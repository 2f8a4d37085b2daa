"""The Learner, its step, and the losses that it takes."""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.train.callbacks import Callback as Callback, Progress as Progress
from burnjax.train.contrastive_losses import (
    clip as clip,
    contrastive as contrastive,
    siglip as siglip,
)
from burnjax.train.display.tensorboard import TensorBoard as TensorBoard
from burnjax.train.divergence import DivergenceError as DivergenceError
from burnjax.train.encoder_decoder import seq2seq as seq2seq
from burnjax.train.learner import Learner as Learner, Result as Result
from burnjax.train.losses import (
    classification as classification,
    regression as regression,
)
from burnjax.train.mesh import init_sharded as init_sharded, shard as shard
from burnjax.train.next_token import (
    language_modelling as language_modelling,
    token_log_probs as token_log_probs,
)
from burnjax.train.output import Output as Output
from burnjax.train.post_training.distillation import distillation as distillation
from burnjax.train.post_training.dpo import dpo as dpo
from burnjax.train.post_training.grpo import grpo as grpo
from burnjax.train.post_training.rollout import Rollout as Rollout
from burnjax.train.signals import Interrupted as Interrupted
from burnjax.train.step.objective import Update as Update
from burnjax.train.step.pure import Step as Step
from burnjax.train.step.state import StepReport as StepReport, TrainState as TrainState

_list_exports(globals())
