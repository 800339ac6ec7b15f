"""Build five tasks of other kinds than those of build.py, which `tune` was not developed on.

    python build_more.py DIR [NAME ...]

It needs what build.py needs.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from build import BATCH, DYNAMO, SEQUENCE, WHISPER, Call, Task, build, exported, photos, pretrained, speech, texts

MPNET, T5 = "sentence-transformers/all-mpnet-base-v2", "google/flan-t5-small"


def generated(model, **feed):
    """Twelve tokens of the model's own answer, for its decoder to read."""
    with torch.no_grad():
        tensors = {name: torch.from_numpy(value) for name, value in feed.items()}
        return model.generate(**tensors, min_new_tokens=12, max_new_tokens=12).numpy()


def answers():
    model = pretrained(T5, "AutoModelForSeq2SeqLM")()
    return [feed | {"decoder_input_ids": generated(model, **feed)} for feed in texts(T5, 4, 20)]


def transcripts():
    model, feeds = pretrained(WHISPER, "AutoModelForSpeechSeq2Seq")(), []
    start = np.array([hf.AutoTokenizer.from_pretrained(WHISPER, language="en", task="transcribe").prefix_tokens])
    for feed in speech(WHISPER, 24):
        with torch.no_grad():
            states = model.model.encoder(torch.from_numpy(feed["input_features"]))[0].numpy()
        feeds.append({"input_ids": np.hstack([start, generated(model, **feed)]), "states": states})
    return feeds


def traced(load, call, *axes):
    """Export with other dynamic axes for each input."""

    def write(path, feed):
        dynamic = {name: dict(enumerate(each)) for name, each in zip(feed, axes, strict=True)}
        example, names = tuple(map(torch.from_numpy, feed.values())), {"input_names": list(feed)}
        with torch.no_grad():
            module = Call(load(), call).eval()
            torch.onnx.export(module, example, path, dynamo=False, opset_version=17, dynamic_axes=dynamic, **names)

    return write


def answer(model, ids, mask, decoder_ids):
    return model(input_ids=ids, attention_mask=mask, decoder_input_ids=decoder_ids, use_cache=False).logits


def transcribe(model, ids, states):
    given = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    return model(**given, encoder_outputs=(states,), use_cache=False).logits


TASKS = {
    "dinov2": Task(
        "features", lambda: photos(48), exported(pretrained("facebook/dinov2-small", "AutoModel"), BATCH), 16
    ),
    "detr": Task(
        "classes",
        lambda: photos(48),
        exported(pretrained("facebook/detr-resnet-50", "AutoModelForObjectDetection"), BATCH),
        16,
    ),
    "flan-t5": Task(
        "classes",
        answers,
        traced(pretrained(T5, "AutoModelForSeq2SeqLM"), answer, SEQUENCE, SEQUENCE, ("batch", "n")),
        8,
    ),
    "mpnet": Task(
        "features", lambda: texts(MPNET, 4, 20), exported(pretrained(MPNET, "AutoModel"), SEQUENCE, **DYNAMO), 8
    ),
    "whisper-decoder": Task(
        "classes", transcripts, traced(pretrained(WHISPER, "AutoModelForSpeechSeq2Seq"), transcribe, SEQUENCE, BATCH), 8
    ),
}

if __name__ == "__main__":
    build(TASKS, Path(sys.argv[1]), sys.argv[2:])
