import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import recorder
from tests.support.processes import answer, assert_nothing_is_left, steps_in

pl = pytest.importorskip("lightning.pytorch")
from recorder.integrations.lightning import RecorderCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def training_step(self, batch):
        scaled = batch / batch.sum(-1, keepdim=True)
        return self.net(scaled).float().square().mean()

    def validation_step(self, batch):
        return self.net(batch).erf()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(callback, model=None, *, bad_batch=None, resume=None, library=pl, **settings):
    data = torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
    if bad_batch is not None:
        data[bad_batch] = 0
    if settings.get("precision") == "scaled":
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        settings |= {"precision": None, "plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [callback] if callback else []
    trainer = library.Trainer(accelerator="cpu", callbacks=callbacks, **{"max_epochs": 1} | quiet | settings)
    try:
        trainer.fit(model or Model(), DataLoader(data), DataLoader(data[:2]), ckpt_path=resume)
    finally:
        assert_nothing_is_left()
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
@pytest.mark.parametrize("watch", [False, True])
def test_a_bad_micro_batch_is_caught_in_the_trainers_step(tmp_path, precision, watch):
    path, model = tmp_path / "run.h5", Model()
    with pytest.raises(recorder.BadStep) as caught:
        callback = RecorderCallback(path, on_bad="raise", watch=watch)
        fit(callback, model, bad_batch=7, accumulate_grad_batches=3, precision=precision)
    assert [answer("first-bad", path)[key] for key in ("samples", "batch", "micro_batch")] == [[7], 7, 1]
    culprit = answer("first-bad", path)["culprit"]
    assert caught.value.step == culprit["step"] == 2
    assert culprit["location"]["code"] == "scaled = batch / batch.sum(-1, keepdim=True)"
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("precision", ["32-true", "scaled"])
def test_a_watched_run_is_clean_and_unchanged(tmp_path, precision):
    path = tmp_path / "run.h5"
    settings = {"accumulate_grad_batches": 5, "max_epochs": 3, "precision": precision, "val_check_interval": 4}
    watched, plain = fit(RecorderCallback(path, watch=True), **settings), fit(None, **settings)
    assert answer("first-bad", path)["verdict"] == "clean"
    assert [point["step"] for point in answer("timeline", path)["points"]] == list(range(9))
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_a_healthy_run_is_clean_and_unchanged(tmp_path, precision):
    path = tmp_path / "run.h5"
    settings = {"accumulate_grad_batches": 5, "max_epochs": 3, "precision": precision, "val_check_interval": 4}
    recorded, plain = fit(RecorderCallback(path), **settings), fit(None, **settings)
    assert steps_in(path) == list(range(recorded.global_step)) == list(range(9))
    assert answer("first-bad", path)["verdict"] == "clean"
    assert all(map(torch.equal, recorded.model.parameters(), plain.model.parameters()))
    if precision == "scaled":
        assert recorded.precision_plugin.scaler.get_scale() < 2.0**20  # so some updates were skipped
    ops = {op["op"] for op in answer("ops", path, "--step", 1)["matches"]}
    assert "aten.div.Tensor" in ops and "aten.erf.default" not in ops


class Evaluated(Model):
    """Its evaluation takes the log of its input."""

    def validation_step(self, batch):
        logits = self.net(batch.log())
        self.log("score", logits.square().mean())
        self.log("rare", logits[logits > 100].mean())

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch.log())


def quiet_trainer(callback, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(accelerator="cpu", callbacks=[callback], max_epochs=2, **quiet | settings)


def rows(count, bad=None):
    data = torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) + 1
    if bad is not None:
        data[bad] = -1
    return DataLoader(data)


@pytest.mark.parametrize(("bad", "step"), [(1, 0), (17, 3)], ids=["sanity check", "validation"])
def test_a_nan_in_validation_is_found_and_training_goes_on(tmp_path, bad, step):
    path = tmp_path / "run.h5"
    trainer = quiet_trainer(RecorderCallback(path, keep_last=1, on_bad="raise"))
    trainer.fit(Evaluated(), rows(3), rows(30, bad))
    found = answer("first-bad", path)
    assert (trainer.global_step, found["harm"]["met"]["text"]) == (6, "returned as `score`")
    assert (found["culprit"]["step"], found["culprit"]["cause"], found["gaps"]) == (step, "log-of-negative", [])


def test_a_longer_validation_makes_no_longer_trace(tmp_path):
    def ops_with(count):
        quiet_trainer(RecorderCallback(tmp_path / "run.h5")).fit(Evaluated(), rows(2), rows(count))
        found = answer("first-bad", tmp_path / "run.h5")
        assert (found["verdict"], [each["cause"] for each in found["noticed"]]) == ("clean", ["empty-mean"])
        return found["ops"]

    assert ops_with(6) == ops_with(60)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_stage_on_its_own_is_recorded_and_spares_the_trace_of_training(tmp_path, stage, capsys):
    path = tmp_path / "run.h5"
    trainer = quiet_trainer(RecorderCallback(path, keep_last=2))
    getattr(trainer, stage)(Evaluated(), rows(12, bad=5))
    assert_nothing_is_left()
    assert (answer("first-bad", path)["culprit"]["step"], "went bad" in capsys.readouterr().err) == (5, True)

    trainer.fit(Evaluated(), rows(2), rows(2))
    getattr(trainer, stage)(Evaluated(), rows(12, bad=5))
    training, later = answer("first-bad", path), answer("first-bad", tmp_path / f"run.{stage}.h5")
    assert (training["verdict"], later["verdict"]) == ("clean", "bad")
    assert f"a later stage has its own trace: run.{stage}.h5" in training["remarks"]


def test_skip_trains_on(tmp_path):
    trainer = fit(RecorderCallback(tmp_path / "run.h5", on_bad="skip", keep_last=1), bad_batch=4)
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert steps_in(tmp_path / "run.h5") == [4, 11]


def test_a_resumed_run_keeps_its_numbers_and_the_older_trace(tmp_path):
    callback = RecorderCallback(tmp_path / "run.h5", every=2)
    fit(callback, limit_train_batches=4).save_checkpoint(tmp_path / "saved.ckpt")
    copy = pickle.loads(pickle.dumps(callback))  # as `ddp_spawn` does
    fit(copy, limit_train_batches=4, max_epochs=2, resume=tmp_path / "saved.ckpt")
    assert (steps_in(tmp_path / "run.h5.1"), steps_in(tmp_path / "run.h5")) == ([0, 2], [4, 6])


@pytest.mark.parametrize(("wrapped", "steps"), [(True, [0, 2]), (False, [0, 1])])
def test_manual_optimization(tmp_path, wrapped, steps):
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers(use_pl_optimizer=wrapped) if batch_idx % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters()) for index in (0, 2)]

    model = Manual()
    model.automatic_optimization = False
    fit(RecorderCallback(tmp_path / "run.h5"), model, limit_train_batches=4)
    assert steps_in(tmp_path / "run.h5") == steps


def test_the_older_package_name_and_an_error_in_the_module(tmp_path):
    older = pytest.importorskip("pytorch_lightning")

    class Failing(older.LightningModule):
        def training_step(self, batch, batch_idx):
            return self.net(batch).sum() * (1 / (2 - batch_idx))

        configure_optimizers = Model.configure_optimizers

    model = Failing()
    model.net = nn.Linear(4, 1)
    with pytest.raises(ZeroDivisionError):
        fit(RecorderCallback(tmp_path / "run.h5"), model, library=older)
    assert steps_in(tmp_path / "run.h5") == [0, 1, 2]


def test_bad_options_fail_when_the_callback_is_made():
    with pytest.raises(TypeError, match="did you mean `keep_last`"):
        RecorderCallback(keep_lst=1)
    with pytest.raises(TypeError, match="from the trainer"):
        RecorderCallback(first_step=1)


def test_a_callback_inside_a_recording_is_refused_and_the_outer_trace_survives(tmp_path):
    trainer = pl.Trainer(accelerator="cpu", callbacks=[RecorderCallback(tmp_path / "b.h5")], default_root_dir=tmp_path)
    with recorder.Recorder(tmp_path / "a.h5"), pytest.raises(RuntimeError, match="cannot be nested"):
        trainer.fit(Model(), DataLoader(torch.rand(2, 4)))
    assert steps_in(tmp_path / "a.h5") == [0] and not (tmp_path / "b.h5").exists()
    assert_nothing_is_left()
