import pytest
import torch
from torch import nn

import recorder
from tests.support.processes import answer, assert_nothing_is_left, steps_in

transformers = pytest.importorskip("transformers")
from recorder.integrations.transformers import RecorderCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore", "error::recorder.RecorderWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        scaled = x / x.sum(-1, keepdim=True)
        output = self.net(scaled if self.training else x.erf())
        return {"loss": (output.float() - labels).square().mean()}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def examples(bad=None):
    rows = torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": row * (index != bad), "labels": 1.0} for index, row in enumerate(rows)]


def train(folder, callback, data, model=None, *, resume=None, scaled=False, **settings):
    defaults = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no", "report_to": []}
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | settings)
    callbacks = [callback] if callback else []
    trainer = InOrder(model or Model(), args, train_dataset=data, eval_dataset=examples()[:2], callbacks=callbacks)
    if scaled:  # what `fp16=True` sets up on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    try:
        trainer.train(resume_from_checkpoint=resume)
    finally:
        assert_nothing_is_left()
        assert "training_step" not in vars(trainer)
    return trainer


PRECISIONS = pytest.mark.parametrize("precision", [{}, {"scaled": True}, {"bf16": True}], ids=str)


@pytest.fixture(autouse=True)
def _forget_mixed_precision(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


@PRECISIONS
@pytest.mark.parametrize("watch", [False, True])
def test_a_bad_micro_batch_is_caught_in_the_trainers_step(tmp_path, precision, watch):
    path, model = tmp_path / "run.h5", Model()
    callback = RecorderCallback(path, on_bad="raise", watch=watch)
    with pytest.raises(recorder.BadStep) as caught:
        train(tmp_path, callback, examples(bad=7), model, gradient_accumulation_steps=3, **precision)
    assert [answer("first-bad", path)[key] for key in ("samples", "batch", "micro_batch")] == [[7], 7, 1]
    culprit = answer("first-bad", path)["culprit"]
    assert caught.value.step == culprit["step"] == 2
    assert culprit["location"]["code"] == "scaled = x / x.sum(-1, keepdim=True)"
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@PRECISIONS
def test_a_watched_run_is_clean_and_unchanged(tmp_path, precision):
    path = tmp_path / "run.h5"
    settings = {"gradient_accumulation_steps": 5, "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 1}
    callbacks = (RecorderCallback(path, watch=True), None)
    watched, plain = (train(tmp_path, each, examples(), **settings | precision) for each in callbacks)
    assert answer("first-bad", path)["verdict"] == "clean"
    assert [point["step"] for point in answer("timeline", path)["points"]] == list(range(watched.state.global_step))
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))


@PRECISIONS
def test_a_healthy_run_is_clean_and_unchanged(tmp_path, precision):
    path = tmp_path / "run.h5"
    settings = {"gradient_accumulation_steps": 5, "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 1}
    recorded = train(tmp_path, RecorderCallback(path), examples(), **settings | precision)
    plain = train(tmp_path, None, examples(), **settings | precision)
    assert steps_in(path) == list(range(recorded.state.global_step)) == list(range(6))
    assert answer("first-bad", path)["verdict"] == "clean"
    assert all(map(torch.equal, recorded.model.parameters(), plain.model.parameters()))
    ops = {op["op"] for op in answer("ops", path, "--step", 1)["matches"]}
    assert "aten.div.Tensor" in ops and "aten.erf.default" not in ops


class Evaluated(Model):
    def forward(self, x, labels):
        output = self.net(x if self.training else x.log())
        return {"loss": (output - labels).square().mean(), "logits": output}


def evaluating_trainer(folder, callbacks, **settings):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 1, "num_train_epochs": 2}
    args = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, save_strategy="no", report_to=[], **sizes | settings
    )
    data = [example | {"x": example["x"] - 2.0 * (index == 7)} for index, example in enumerate(examples())]
    return InOrder(Evaluated(), args, train_dataset=examples(), eval_dataset=data, callbacks=callbacks)


def test_a_nan_in_evaluation_is_found_and_training_goes_on(tmp_path):
    path = tmp_path / "run.h5"
    trainer = evaluating_trainer(tmp_path, [RecorderCallback(path, keep_last=1, on_bad="raise")], eval_strategy="epoch")
    trainer.train()
    found = answer("first-bad", path)
    assert (trainer.state.global_step, found["harm"]["role"], found["gaps"]) == (6, "output", [])
    assert (found["culprit"]["step"], found["culprit"]["cause"]) == (3, "log-of-negative")


@pytest.mark.parametrize("stage", ["evaluate", "predict"])
def test_a_stage_on_its_own_is_recorded_and_spares_the_trace_of_training(tmp_path, stage):
    path = tmp_path / "run.h5"
    trainer = evaluating_trainer(tmp_path, [RecorderCallback(path, keep_last=2)])
    getattr(trainer, stage)(trainer.eval_dataset)
    assert_nothing_is_left()
    assert answer("first-bad", path)["culprit"]["step"] == 7

    trainer.train()
    getattr(trainer, stage)(trainer.eval_dataset)
    verdicts = [answer("first-bad", each)["verdict"] for each in (path, tmp_path / f"run.{stage}.h5")]
    assert verdicts == ["clean", "bad"]


def test_a_callback_that_was_added_late_says_what_it_missed(tmp_path):
    trainer = evaluating_trainer(tmp_path, [])
    trainer.add_callback(RecorderCallback(tmp_path / "run.h5"))
    with pytest.warns(recorder.RecorderWarning, match="not recorded"):
        trainer.evaluate()
    trainer.evaluate()
    assert answer("first-bad", tmp_path / "run.h5")["verdict"] == "bad"


def test_skip_trains_on(tmp_path):
    trainer = train(tmp_path, RecorderCallback(tmp_path / "run.h5", on_bad="skip", keep_last=1), examples(bad=4))
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert steps_in(tmp_path / "run.h5") == [4, 11]


def test_a_resumed_language_model_keeps_its_numbers(tmp_path):
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    data = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(4, 4)]
    train(tmp_path, None, data, transformers.GPT2LMHeadModel(config), max_steps=2, save_strategy="steps")
    callback, model = RecorderCallback(tmp_path / "run.h5"), transformers.GPT2LMHeadModel(config)
    train(tmp_path, callback, data, model, resume=True)
    assert steps_in(tmp_path / "run.h5") == [2, 3]
    assert answer("first-bad", tmp_path / "run.h5")["verdict"] == "clean"


def test_an_error_in_the_data_seals_the_trace(tmp_path):
    with pytest.raises(TypeError):
        train(tmp_path, RecorderCallback(tmp_path / "run.h5"), [*examples()[:4], {"x": torch.ones(4), "labels": None}])
    assert steps_in(tmp_path / "run.h5")[:3] == [0, 1, 2]
