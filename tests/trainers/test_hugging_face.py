"""`track_trainer` on the real `Trainer` and TRL's, each against the same run untracked."""

import os

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.testing import assert_close

from tensorkit import get_provenance, load_provenance, read_provenance, track_trainer
from tensorkit.trainers.hugging_face import PRIVATE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(fork|pin_memory|fan_in_fan_out)")
TRAIN = {"train", *(("id", number) for number in range(8))}


def rows(numbers):
    return [{"input_ids": [1, n % 8, 2], "labels": [1, n % 8, 2], "id": n, "text": "unused"} for n in numbers]


def new_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def usual(folder):
    quiet = {"disable_tqdm": True, "use_cpu": True, "logging_steps": 1, "output_dir": str(folder), "bf16": False}
    steps = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    return quiet | steps | {"per_device_train_batch_size": 2, "learning_rate": 0.01}


def new_trainer(folder, data=datasets.Dataset.from_list, model=new_model, callbacks=None, sets=None, **settings):
    settings = transformers.TrainingArguments(**usual(folder) | settings)
    evaluation = {name: data(rows([100, 101])) for name in sets} if sets else data(rows([100, 101]))
    return transformers.Trainer(model(), settings, None, data(rows(range(8))), evaluation, callbacks=callbacks)


def tracked_twin(build, folder, **options):
    """Train untracked and tracked. Returns the second trainer and its run."""
    plain = build(folder / "plain")
    plain.train()
    trainer = build(folder / "tracked")
    run = track_trainer(trainer, **options)
    trainer.train()
    assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    return trainer, run


def with_lora():
    return peft.get_peft_model(new_model(), peft.LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"))


CHECKPOINTING = "activation" if hasattr(transformers.TrainingArguments, "activation_checkpointing") else "gradient"
SETTINGS = {
    "the defaults": {},
    "a list": {"data": list},
    "a stream": {"data": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()},
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1},
    "checkpointing": {f"{CHECKPOINTING}_checkpointing": True},
    "LoRA": {"model": with_lora},
    "bf16": {"bf16": True},
    "compiled": {"torch_compile": True, "torch_compile_backend": "aot_eager"},
    "inductor": {"torch_compile": True},
    "several sets": {"sets": ["near", "far"]},
    "a limit": {"save_total_limit": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_people_use(name, tmp_path):
    torch.compiler.reset()
    trainer, run = tracked_twin(lambda folder: new_trainer(folder, **SETTINGS[name]), tmp_path, by="id")
    trainer.predict(rows([102]))
    trainer.evaluate()
    assert get_provenance(trainer.model) == TRAIN
    assert [run.check(label).verdict for label in ("train", "evaluation", ("id", 102))] == ["tainted", "clean", "clean"]
    trainer.save_model(tmp_path / "published")
    for folder in (tmp_path / "tracked" / "checkpoint-4", tmp_path / "published"):
        record = read_provenance(folder)
        assert (record.labels, record.doubts) == (TRAIN, set())
        assert all("lora" in key for key in record.tensors) == (name == "LoRA")
        assert not [file for file in folder.glob("*.[pb]*") if b"tensorkit" in file.read_bytes()]
    if name != "a limit":
        assert len(read_provenance(tmp_path / "tracked" / "checkpoint-2").labels) == 1 + 4


class Watcher(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        control.should_training_stop = metrics["eval_loss"] < 0


def has_seen_enough(state):
    return len(state.log_history) > 99


class Peeker(transformers.TrainerCallback):
    @torch.no_grad()
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = has_seen_enough(state)


STEERING = {
    "load_best_model_at_end": {"load_best_model_at_end": True},
    "EarlyStoppingCallback": {"callbacks": [transformers.EarlyStoppingCallback(9)], "metric_for_best_model": "loss"},
    "ReduceLROnPlateau": {"lr_scheduler_type": "reduce_lr_on_plateau"},
    "your Watcher": {"callbacks": [Watcher()]},
    "your Peeker": {"callbacks": [Peeker()]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEERING)
def test_scores_that_could_steer(name, tmp_path):
    trainer, run = tracked_twin(lambda folder: new_trainer(folder, **STEERING[name]), tmp_path)
    assert run.check("train").verdict == "tainted"
    assert run.check("evaluation").verdict == "unknown" and name in run.check("evaluation").reason
    trainer.save_model(tmp_path / "published")
    published = load_provenance(type(trainer.model).from_pretrained(tmp_path / "published"), tmp_path / "published")
    assert get_provenance(published) == {"train"} and read_provenance(tmp_path / "published").doubts == {"evaluation"}


def test_the_best_model_has_only_the_rows_that_it_saw(tmp_path):
    trainer = new_trainer(tmp_path, load_best_model_at_end=True, metric_for_best_model="rank", greater_is_better=True)
    ranks = iter([2, 1])
    trainer.compute_metrics = lambda _: {"rank": next(ranks)}
    track_trainer(trainer, by="id")
    trainer.train()
    assert get_provenance(trainer.model) == read_provenance(tmp_path / "checkpoint-2").labels < TRAIN


@pytest.mark.parametrize("first", ["evaluate", "train"])
def test_training_after_scores_were_returned(first, tmp_path):
    run = track_trainer(trainer := new_trainer(tmp_path))
    getattr(trainer, first)()
    assert run.check("evaluation").ok
    trainer.train()
    assert run.check("evaluation").verdict == "unknown"


def test_an_evaluation_loader_that_the_user_takes_is_labelled(tmp_path):
    track_trainer(trainer := new_trainer(tmp_path))
    assert get_provenance(list(trainer.get_eval_dataloader())) == {"evaluation"}


HERE = f"import sys; sys.path.insert(0, {os.path.dirname(__file__)!r}); from test_hugging_face import *"


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed(tmp_path, run_python):
    run_python(f"""
        {HERE}

        class Kill(transformers.TrainerCallback):
            def on_save(self, *args, **kwargs):
                os._exit(0)

        track_trainer(trainer := new_trainer("run", callbacks=[Kill()]), by="id")
        trainer.train()
    """)
    (plain := new_trainer(tmp_path / "plain")).train()
    run = track_trainer(trainer := new_trainer(tmp_path / "run"), by="id")
    trainer.train(resume_from_checkpoint=True)
    assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert get_provenance(trainer.model) == TRAIN and run.check("evaluation").ok

    run = track_trainer(trainer := new_trainer(tmp_path / "other"))
    with pytest.warns(UserWarning, match="no provenance record"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "plain" / "checkpoint-2"))
    assert run.check("evaluation").verdict == "unknown" and read_provenance(tmp_path / "other" / "checkpoint-4").doubts


@pytest.mark.slow
def test_two_ranks(tmp_path, run_two_ranks):
    printed = run_two_ranks(f"""
        {HERE}
        from pathlib import Path

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        folder = Path({str(tmp_path)!r})
        options = dict(ddp_backend="gloo", per_device_train_batch_size=1)
        trainer, run = tracked_twin(lambda folder: new_trainer(folder, **options), folder, by="id")
        record = read_provenance(folder / "tracked" / "checkpoint-4")
        print(trainer.args.world_size, record.labels == TRAIN, record.doubts, run.check("evaluation").verdict)
    """)
    assert [text.splitlines()[-1] for text in printed] == ["2 True frozenset() clean"] * 2


def new_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "a": 1, "b": 2, "c": 3}, "<eos>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")


def texts(numbers, **columns):
    return datasets.Dataset.from_list([{**columns, "id": number} for number in numbers])


def sft(folder, **settings):
    data = {"train_dataset": texts(range(8), text="a b c "), "eval_dataset": texts([100], text="c b ")}
    return trl.SFTTrainer(
        new_model(), trl.SFTConfig(**usual(folder), **settings), processing_class=new_tokenizer(), **data
    )


def dpo(folder):
    pair = {"prompt": "a ", "chosen": "b b ", "rejected": "c "}
    data = {"train_dataset": texts(range(8), **pair), "eval_dataset": texts([100], **pair)}
    return trl.DPOTrainer(
        new_model(), new_model(), trl.DPOConfig(**usual(folder)), processing_class=new_tokenizer(), **data
    )


@pytest.mark.parametrize("build", [sft, dpo])
def test_trl(build, tmp_path):
    trainer, run = tracked_twin(build, tmp_path, by="id")
    assert get_provenance(trainer.model) == TRAIN and run.check("evaluation").ok


def test_packing_drops_the_column(tmp_path):
    with pytest.raises(ValueError, match="packing"):
        track_trainer(sft(tmp_path, packing=True, packing_strategy="wrapped", max_length=4), by="id")


def test_bad_calls(tmp_path):
    trainer = new_trainer(tmp_path)
    assert [name for name in PRIVATE if not hasattr(trainer, name)] == [], "transformers has dropped a private name"
    for options, error in [({"train": 0.5}, TypeError), ({"by": "di"}, ValueError), ({"train": set()}, ValueError)]:
        with pytest.raises(error, match=r"label|column"):
            track_trainer(trainer, **options)
    with pytest.raises(TypeError, match="needs a Hugging Face or Lightning Trainer, not GPT2"):
        track_trainer(trainer.model)
    track_trainer(trainer)
    with pytest.raises(ValueError, match="tracked already"):
        track_trainer(trainer)


def test_too_many_rows_are_refused_before_training(tmp_path):
    trainer = new_trainer(tmp_path)
    trainer.train_dataset = datasets.Dataset.from_dict({"id": [f"{number:0200}" for number in range(350_000)]})
    with pytest.raises(ValueError, match=r"350,000 labels.* 64 MiB"):
        track_trainer(trainer, by="id")


def test_a_record_that_cannot_be_written(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2" / "provenance.json").write_text("someone else's")
    track_trainer(trainer := new_trainer(tmp_path))
    with pytest.warns(UserWarning, match="is saved, but its provenance record is not"):
        trainer.train()
    assert {"optimizer.pt", "model.safetensors", "provenance.json"} <= set(os.listdir(tmp_path / "checkpoint-2"))


def long_rows(numbers, first_id=0):
    tokens = [torch.randint(8, (12,), generator=torch.Generator().manual_seed(n)).tolist() for n in numbers]
    return [
        {"input_ids": ids, "labels": ids, "id": first_id + n, "source": n % 2}
        for n, ids in zip(numbers, tokens, strict=True)
    ]


SHARED = {
    "the training set": (lambda data, train: train, None, "tainted", "8 of its 8 rows"),
    "shared ids": (lambda data, train: data(rows([6, 7, 8])), "id", "tainted", "2 of its 3 values of 'id'"),
    "copies": (lambda data, train: data(long_rows(range(5, 9))), None, "unknown", "3 of its 4 rows"),
    "copies under other ids": (lambda data, train: data(long_rows(range(5, 9), 50)), "id", "unknown", "3 of its 4"),
    "a shared source": (lambda data, train: data(long_rows(range(8, 12))), ["id", "source"], "clean", ""),
}


@pytest.mark.parametrize("data", [list, datasets.Dataset.from_list], ids=["list", "datasets"])
@pytest.mark.parametrize("name", SHARED)
def test_evaluation_rows_that_were_trained_on(name, data, tmp_path):
    evaluation, by, verdict, words = SHARED[name]
    trainer = new_trainer(tmp_path, remove_unused_columns=True)
    trainer.train_dataset = data([{key: row[key] for key in row if by or key != "id"} for row in long_rows(range(8))])
    trainer.eval_dataset = evaluation(
        lambda rows: data([{k: row[k] for k in row if by or k != "id"} for row in rows]), trainer.train_dataset
    )
    run = track_trainer(trainer, by=by)
    trainer.train()
    record, check = read_provenance(tmp_path / "checkpoint-4"), run.check("evaluation")
    assert check.verdict == verdict and words in check.reason
    assert ["evaluation" in record.labels, "evaluation" in record.doubts] == [
        verdict == "tainted",
        verdict == "unknown",
    ]
