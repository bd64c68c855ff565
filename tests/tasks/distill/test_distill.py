import jax
import numpy as np
import pytest

from meshwright.config.load import finetune_config
from meshwright.errors import InputError
from meshwright.kernels.tuning import TUNING
from meshwright.nn.divergence import summed_divergence
from meshwright.nn.head import Head
from meshwright.parallel.sharding import Execution
from meshwright.store.weight_source import one_device_mesh
from tests.support import tiny
from tests.support.post_training import save_moved
from tests.support.setups import prepared


def test_the_student_nears_its_teacher_and_knows_if_that_changes(llama, story, tmp_path):
    teacher = save_moved(tmp_path / "teacher", tiny.LLAMA, distance=0.03)
    settings = {"data.validation_fraction": 0.2, "distill.quantize": "int8"}
    result = tiny.finetune(llama, story, tmp_path / "run", settings, teacher=teacher, steps=30, lr=3e-3)
    assert result.validation_loss < result.validation_loss_before / 2
    assert result.held_out["label_loss"] > 5  # The teacher knows nothing of the text, so neither does the student.
    save_moved(teacher, tiny.LLAMA, distance=0.01)
    with pytest.raises(InputError, match="the teacher has changed"):
        tiny.finetune(llama, story, tmp_path / "run", settings, teacher=teacher, steps=30, lr=3e-3)


def test_a_teacher_with_another_vocabulary_is_refused(llama, story, tmp_path):
    teacher = tiny.save_model(tmp_path / "teacher", tiny.LLAMA, style="metaspace")
    with pytest.raises(InputError, match="another vocabulary"):
        tiny.finetune(llama, story, tmp_path / "run", teacher=teacher)


def test_added_tokens_must_not_change_places(llama, story, tmp_path):
    teacher = tiny.finetune(llama, story, tmp_path / "teacher", {"model.add_tokens": "<a>,<b>"}, steps=1).run
    with pytest.raises(InputError, match="another vocabulary"):
        tiny.finetune(llama, story, tmp_path / "run", {"model.add_tokens": "<b>,<a>"}, teacher=teacher)
    assert (
        "has these tokens: <a>; <b>"
        in prepared(finetune_config(llama, [str(story)], {"teacher": teacher, "method": "distill"}, {})).notes[0]
    )


def test_all_the_logits_are_never_held():
    vocab, seq = 2**15, 2**15
    assert vocab * seq == 32 * TUNING["cpu"].least_logits_per_chunk

    def loss(table, hidden):
        heads = Head(table, None, vocab, None), Head(2 * table, None, vocab, None)
        return summed_divergence(heads, hidden, hidden, hidden[..., 0], 0.5, 1.0, Execution(one_device_mesh()))

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((vocab, 8), (1, seq, 8))]
    memory = jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * vocab * seq / 3
