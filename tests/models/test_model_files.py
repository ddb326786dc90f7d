import json
import shutil

import pytest
from huggingface_hub.errors import GatedRepoError

from forearm.core.errors import InputError
from forearm.core.records import Completion, Message
from forearm.models.generation import generate_completions
from forearm.models.model_files import resolve_model
from forearm.models.protocols import GenerationRequest, SamplingParams


@pytest.fixture
def model_directory(make_tiny_model, tmp_path):
    return shutil.copytree(make_tiny_model(), tmp_path / "model")


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_revision_depends_on_file_content_only(model_directory, make_tiny_model):
    original_revision = resolve_model(make_tiny_model()).revision
    assert resolve_model(str(model_directory)).revision == original_revision
    update_json_file(model_directory / "config.json", rms_norm_eps=0.1)
    assert resolve_model(str(model_directory)).revision != original_revision


def test_download_weights_rejects_pickle_files(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="does not load pickle files"):
        resolve_model(str(model_directory)).download_weights()


def test_loading_does_not_run_remote_code(model_directory, load_model):
    marker_file = model_directory / "executed"
    (model_directory / "custom.py").write_text(f"open({str(marker_file)!r}, 'w')")
    update_json_file(
        model_directory / "config.json",
        model_type="custom",
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    )
    with pytest.raises(InputError, match="Cannot load"):
        load_model(model_directory).get_max_model_len()
    assert not marker_file.exists()


def test_resolve_model_mentions_hf_token_for_gated_model(monkeypatch):
    def raise_gated_error(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_gated_error)
    with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
        resolve_model("example/model")


def test_resolve_model_requires_chat_template_by_default(model_directory):
    (model_directory / "chat_template.jinja").unlink()
    assert (
        resolve_model(str(model_directory), requires_chat_template=False).model_directory == model_directory
    )
    with pytest.raises(InputError, match="has no chat template"):
        resolve_model(str(model_directory))


def test_generation_stops_at_every_eos_token_of_generation_config(model_directory, load_model):
    update_json_file(model_directory / "generation_config.json", eos_token_id=list(range(600)))
    request = GenerationRequest((Message("user", "Hi"),), SamplingParams(max_tokens=5))
    assert generate_completions(load_model(model_directory), [request]) == [Completion("", "stop")]
