"""Export the corpus's PyTorch models with a fixed batch of 1, with both exporters, to try a dynamic batch on them.

    python -m tests.benchmarks.build_fixed_batch DIR [NAME ...]

Then run `python -m tests.benchmarks.fixed_batch DIR`. It needs what build_corpus.py needs.
"""

import sys
from pathlib import Path

from tests.benchmarks.build_corpus import build, exported, images, llama, pretrained, tokens

MODELS = {
    "minilm": (pretrained("sentence-transformers/all-MiniLM-L6-v2"), tokens(1, 32, type_ids=True)),
    "resnet50": (pretrained("microsoft/resnet-50"), images(1)),
    "vit": (pretrained("google/vit-base-patch16-224"), images(1)),
    "gpt2": (pretrained("distilbert/distilgpt2", "AutoModelForCausalLM", use_cache=False), tokens(1, 32)),
    "bert": (pretrained("google-bert/bert-base-uncased"), tokens(1, 32, type_ids=True)),
    "llama-deep": (llama(layers=80, width=128), tokens(1, 32)),
    "llama-3gb": (llama(layers=16, width=2048), tokens(1, 32)),
}
EXPORTERS = {"script": {}, "dynamo": {"dynamo": True, "opset_version": 18}}
RECIPES = {
    f"{name}-{exporter}": exported(load, [feed], (), **options)
    for name, (load, feed) in MODELS.items()
    for exporter, options in EXPORTERS.items()
}

if __name__ == "__main__":
    build(RECIPES, Path(sys.argv[1]), sys.argv[2:])
