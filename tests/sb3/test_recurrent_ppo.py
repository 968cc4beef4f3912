"""The oracle is sb3-contrib's own class, on the same seed."""

import copy
import functools
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import recurl
from recurl.sb3 import RecurrentPPO
from recurl.sb3.minibatches import pack
from tests.sb3.helpers import FORCES, IMAGE, MIXED, Extractor, noise, small

BOTH = (sb3_contrib.RecurrentPPO, RecurrentPPO)
SHARED = dict(shared_lstm=True, enable_critic_lstm=False)
CASES = {
    "separate critic": dict(),
    "shared": dict(network=SHARED),
    "no critic LSTM": dict(network=dict(enable_critic_lstm=False)),
    "layers": dict(network=dict(n_lstm_layers=3, net_arch=dict(pi=[], vf=[4, 5]))),
    "no bias": dict(network=dict(SHARED, n_lstm_layers=2, lstm_kwargs=dict(bias=False))),
    "own extractors": dict(
        network=dict(features_extractor_class=Extractor, share_features_extractor=False)
    ),
    "images": dict(
        spaces=[IMAGE],
        policy="CnnLstmPolicy",
        network=dict(features_extractor_kwargs=dict(features_dim=8)),
    ),
    "dict": dict(spaces=[MIXED], network=dict(features_extractor_kwargs=dict(cnn_output_dim=8))),
    "value clipping": dict(spaces=[Discrete(5), FORCES], clip_range_vf=0.01, clip_range=0.01),
    "gSDE": dict(spaces=[Box(-1, 1, (2, 2)), FORCES], use_sde=True, sde_sample_freq=4),
    "squashed": dict(
        spaces=[Box(-1, 1, (2,)), FORCES],
        use_sde=True,
        network=dict(squash_output=True, log_std_init=-2),
    ),
    "one batch": dict(spaces=[MultiBinary(3), MultiDiscrete([2, 4])], batch_size=None),
    "tiny batches": dict(batch_size=7, normalize_advantage=False),
    "early stop": dict(target_kl=1e-7),
    "AdamW": dict(network=dict(optimizer_class=torch.optim.AdamW)),
}


def trained(algorithm, spaces=(), **options):
    """The model after two updates, what they logged, and each minibatch's loss and gradients."""
    model, seen = small(algorithm, noise(*spaces), **options), []
    backward = torch.Tensor.backward

    def record(loss):
        backward(loss)
        weights = model.policy.named_parameters()
        seen.append({"loss": loss.detach()} | {k: v.grad.clone() for k, v in weights})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", record)
        model.learn(120)
    logged = {k: float(v) for k, v in model.logger.name_to_value.items() if k.startswith("train/")}
    return model, logged, seen


def assert_same_training(**options):
    (theirs, *expected), (ours, *found) = (trained(algorithm, **options) for algorithm in BOTH)
    assert all(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("case", CASES)
def test_every_minibatch_has_the_same_loss_and_gradients(case, caplog):
    assert_same_training(**CASES[case])
    assert not caplog.messages


def test_neither_the_step_loop_nor_the_padding_runs(monkeypatch):
    monkeypatch.delattr(nn.LSTM, "forward")
    monkeypatch.delattr(sb3_contrib.common.recurrent.buffers, "create_sequencers")
    assert small(RecurrentPPO).learn(60)._n_updates == 2


class OwnLoop(MlpLstmPolicy):
    @staticmethod
    def _process_sequence(features, *rest):
        return MlpLstmPolicy._process_sequence(2 * features, *rest)


class SeesPadding(MlpLstmPolicy):
    def evaluate_actions(self, *arguments):
        values, *rest = super().evaluate_actions(*arguments)
        return values + len(values), *rest


class Hooked(MlpLstmPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lstm_critic.register_forward_hook(lambda _, __, output: (-output[0], output[1]))


BATCH_NORM = dict(
    features_extractor_class=Extractor,
    features_extractor_kwargs=dict(last=functools.partial(nn.BatchNorm1d, 5)),
)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(network=dict(n_lstm_layers=2, lstm_kwargs=dict(dropout=0.5))), "dropout"),
        (dict(policy=OwnLoop), "own _process_sequence"),
        (dict(policy=SeesPadding), "own evaluate_actions"),
        (dict(policy=Hooked), "hook"),
        (dict(network=BATCH_NORM), "batch statistics"),
    ],
)
def test_what_the_kernels_cannot_do_runs_the_original_and_says_so_once(options, cause, caplog):
    assert_same_training(**options)
    assert [cause in message for message in caplog.messages] == [True]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40))
def test_a_packed_step_follows_the_one_before_it_or_needs_none(flags):
    episode_starts, env_starts = np.array(flags).T
    places = pack(episode_starts, env_starts)
    assert sorted(places[places >= 0]) == list(range(len(flags)))
    for (column, time), step in np.ndenumerate(places):
        if step >= 0 and not episode_starts[step]:
            is_from_stored_state = step == 0 or env_starts[step]
            assert (time == 0) == is_from_stored_state
            assert time == 0 or places[column, time - 1] == step - 1


class Meddler(BaseCallback):
    """Reads the loop's variables, and changes a weight in a way that autograd does not see."""

    def _on_training_start(self):
        self.seen = []

    def _on_step(self):
        self.model.policy.lstm_critic.weight_hh_l0.data *= 1.05
        self.seen.append([self.locals[name] for name in ("values", "log_probs", "lstm_states")])
        return self.n_calls < 30


def test_callbacks_see_the_same_and_may_change_weights_and_stop():
    callbacks = Meddler(), Meddler()
    for algorithm, callback in zip(BOTH, callbacks, strict=True):
        assert small(algorithm, VecNormalize(noise())).learn(999, callback).num_timesteps == 90
    torch.testing.assert_close(callbacks[1].seen, callbacks[0].seen, rtol=1e-4, atol=1e-4)


def test_nothing_stays_replaced_even_after_an_error():
    def fail(progress):
        raise KeyboardInterrupt

    model = small(RecurrentPPO).learn(60)
    groups = copy.copy(model.policy.optimizer.param_groups[0])
    model.clip_range = fail
    with pytest.raises(KeyboardInterrupt):
        model.learn(60)
    assert "_process_sequence" not in vars(model.policy)
    assert "_get_samples" not in vars(model.rollout_buffer)
    assert model.policy.optimizer.param_groups[0]["fused"] is groups["fused"] is None


@pytest.mark.parametrize(("writer", "reader"), [BOTH, BOTH[::-1]])
def test_each_library_trains_on_from_the_others_file(writer, reader, tmp_path):
    small(writer, network=dict(n_lstm_layers=2)).learn(60).save(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as file:
        assert not any(b"recurl.sb3" in file.read(name) for name in file.namelist())
    expected, found = (
        algorithm.load(tmp_path / "model.zip", noise()).learn(60).get_parameters()
        for algorithm in (writer, reader)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_the_audit_sees_the_lstm():
    with recurl.audit_training(seconds=600) as report:
        small(RecurrentPPO).learn(180)
    assert report.verdict == "clean", report


def test_without_the_extra_the_error_names_it():
    program = "import sys; sys.modules['sb3_contrib'] = None; from recurl.sb3 import RecurrentPPO"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "recurl[sb3]" in error
