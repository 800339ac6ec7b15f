"""Build models of kinds that the corpus lacks, and that fnopt was not tuned on.

    python -m tests.benchmarks.build_others DIR [NAME ...]

It writes the same files as build_corpus.py. Each recipe imports only its own exporter: scikit-learn with skl2onnx,
torch with torchvision or transformers, or tensorflow with tf2onnx. The weights are random, or fitted to random data.
"""

import sys
from pathlib import Path

import numpy as np

from tests.benchmarks.build_corpus import build, llama, rng

WORDS = ("model", "graph", "node", "weight", "fast", "slow", "cache", "runs", "café", "the", "a")


def sentences(count):
    return [" ".join(rng.choice(WORDS, 6)) for _ in range(count)]


def sklearn_forest(path):
    """Named columns of two types, and a ZipMap for the probabilities."""
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn import compose, ensemble, impute, pipeline, preprocessing

    def rows(count):
        numbers = {name: rng.standard_normal(count, np.float32) for name in ("age", "income")}
        return pd.DataFrame(numbers | {"city": rng.choice(WORDS, count).astype(object)})

    numeric = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numeric, ["age", "income"]), (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"])
    )
    model = pipeline.make_pipeline(columns, ensemble.RandomForestClassifier(200, random_state=0))
    path.write_bytes(to_onnx(model.fit(rows(3000), rng.integers(0, 3, 3000)), rows(1)).SerializeToString())
    return [
        {name: column.to_numpy(str if name == "city" else None)[:, None] for name, column in rows(count).items()}
        for count in (5, 1)
    ]


def sklearn_text(path):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn import feature_extraction, linear_model, pipeline

    model = pipeline.make_pipeline(feature_extraction.text.TfidfVectorizer(), linear_model.LogisticRegression())
    model.fit(sentences(200), rng.choice(["ham", "spam"], 200))
    options = {feature_extraction.text.TfidfVectorizer: {"locale": "C"}}
    exported = to_onnx(model, initial_types=[("text", StringTensorType([None, 1]))], options=options)
    path.write_bytes(exported.SerializeToString())
    return [{"text": np.array(sentences(count))[:, None]} for count in (4, 1)]


def detector(name, **settings):
    """From torchvision, with its resizing, box decoding and non-maximum suppression."""

    def recipe(path):
        import torch
        import torchvision

        torch.manual_seed(0)
        model = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=8, **settings)
        feeds = [{"images": rng.random((1, 3, *size), np.float32)} for size in ((320, 320), (240, 300))]
        example = torch.from_numpy(feeds[0]["images"])
        with torch.no_grad():
            for layer in model.modules():  # with the initial statistics, the activations die out
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.momentum = 1
            model.backbone.train()(torch.cat([example, 1 - example]))
            axes = {"images": {2: "height", 3: "width"}}
            torch.onnx.export(model.eval(), (example,), path, input_names=["images"], dynamic_axes=axes, dynamo=False)
        return feeds

    return recipe


def decoder_with_cache(path, layers=6):
    import torch
    import transformers

    def feed(batch, past, new):
        cache = {name: rng.standard_normal((batch, 2, past, 64), np.float32) for name in caches}
        tokens = {"input_ids": rng.integers(5, 9000, (batch, new))}
        return tokens | {"attention_mask": np.ones((batch, past + new), np.int64)} | cache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = llama(layers, 512)(transformers)

        def forward(self, tokens, mask, *past):
            cache = transformers.DynamicCache()
            for layer in range(layers):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    torch.manual_seed(0)
    caches = [f"past.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    feeds = [feed(2, 5, 3), feed(1, 9, 1), feed(1, 0, 6)]
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in caches}
    names = {"input_names": list(axes), "output_names": ["logits", *(name.replace("past", "now") for name in caches)]}
    with torch.no_grad():
        example = tuple(map(torch.from_numpy, feeds[0].values()))
        torch.onnx.export(Step().eval(), example, path, **names, dynamic_axes=axes, dynamo=False, opset_version=17)
    return feeds


def from_tensorflow(make, feeds):
    def recipe(path):
        import tensorflow as tf
        import tf2onnx

        tf.keras.utils.set_random_seed(0)
        model, ((name, array),) = make(tf.keras), feeds[0].items()
        signature = [tf.TensorSpec((None, *array.shape[1:]), array.dtype, name)]
        tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature, opset=17, output_path=str(path))
        return feeds

    return recipe


def recurrent(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((20,), dtype="int32"),
            layers.Embedding(1000, 32),
            layers.Bidirectional(layers.LSTM(48, return_sequences=True)),
            layers.GRU(32),
            layers.Dense(5, "softmax"),
        ]
    )


RECIPES = {
    "sklearn-forest": sklearn_forest,
    "sklearn-text": sklearn_text,
    "ssdlite": detector("ssdlite320_mobilenet_v3_large"),
    "mask-rcnn": detector("maskrcnn_resnet50_fpn_v2", min_size=240, max_size=320, rpn_post_nms_top_n_test=20),
    "llama-kv": decoder_with_cache,
    "tf-efficientnet": from_tensorflow(
        lambda keras: keras.applications.EfficientNetV2B0(weights=None, include_preprocessing=False),
        [{"image": rng.random((batch, 224, 224, 3), np.float32)} for batch in (2, 1)],
    ),
    "tf-lstm": from_tensorflow(recurrent, [{"words": rng.integers(0, 1000, (n, 20), np.int32)} for n in (3, 1)]),
}

if __name__ == "__main__":
    build(RECIPES, Path(sys.argv[1]), sys.argv[2:])
