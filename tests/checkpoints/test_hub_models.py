"""Real weights from the Hugging Face hub."""

import huggingface_hub
import pytest
from checkpoints.specimens import norm
from safetensors import safe_open

from normprobe import NormProbeError, scan_checkpoints
from normprobe.checkpoints import Request, hub, inspect_model
from normprobe.checkpoints.models.tokenizers import named_tokenizer
from normprobe.record import MODEL


def downloaded(name):
    try:
        return hub.fetch_checkpoints(name)[0].folder
    except NormProbeError as error:
        pytest.skip(str(error))


def test_the_norm_of_a_large_embedding():
    with safe_open(downloaded("openai-community/gpt2") / "model.safetensors", "pt") as file:
        exact = norm(file.get_tensor("wte.weight"))
    run = scan_checkpoints("openai-community/gpt2")
    assert run.table("param_norm").at(0)["wte.weight"] == pytest.approx(exact, rel=1e-6)


def test_t5_finds_its_own_objective_easy():
    downloaded("google-t5/t5-small")
    run = inspect_model(Request(["google-t5/t5-small"]))
    assert [stack.name for stack in run.layout.stacks] == ["encoder.block", "decoder.block"]
    # Guessing costs 10.4, and so would targets that are misaligned or wrongly marked.
    assert run.table("loss").at(0)[MODEL] < 3


def test_a_downloaded_tokenizer_takes_one_request():
    """With the hub down, each further request would wait through the client's retries."""
    downloaded("openai-community/gpt2")
    named_tokenizer("openai-community/gpt2", False)
    requests, hooks = [], huggingface_hub.get_session().event_hooks["request"]
    hooks.append(requests.append)
    try:
        tokenizer = named_tokenizer("openai-community/gpt2", False)
    finally:
        hooks.remove(requests.append)
    assert tokenizer("Hello world")["input_ids"] == [15496, 995]
    assert {request.url.path.rpartition("/")[2] for request in requests} == {"config.json"}
