"""Realistic inputs for the models of build_blind.py. The first of each list is short and has a small batch."""

import base64
import json

import numpy as np
from PIL import Image, ImageDraw

VOCABULARY = 1000
START, PADDING, SEPARATOR = 0, 1, 2
WORDS = ("Invoice", "total", "2048", "the", "Station", "Road", "open", "daily", "No.", "17:45", "price", "and")


def padded_tokens(rng, batch, length):
    """Token ids that are padded on the right, and the length of each row."""
    lengths = np.array([length, *rng.integers(length // 2, length, batch - 1)])
    ids = rng.integers(3, VOCABULARY, (batch, length))
    ids[:, 0] = START
    ids[np.arange(batch), lengths - 1] = SEPARATOR
    return np.where(np.arange(length) < lengths[:, None], ids, PADDING), lengths


def padded_texts(rng):
    texts = [padded_tokens(rng, *shape)[0] for shape in ((2, 12), (1, 7), (4, 48), (40, 14), (2, 160), (1, 512))]
    return [{"input_ids": ids, "attention_mask": (ids != PADDING).astype(np.int64)} for ids in texts]


def sentences_with_lengths(rng):
    shapes = ((2, 9), (1, 4), (5, 40), (48, 12), (2, 300))
    return [dict(zip(("tokens", "lengths"), padded_tokens(rng, *shape), strict=True)) for shape in shapes]


def decoding_steps(rng, step, empty_cache, longest):
    """The feeds of several generations. Each has a prompt, padded on the left, and then steps that use the cache."""
    feeds = []
    for batch, lengths in ((2, (9, 1, 4)), (1, (5, 1, 1)), (20, (12, 1)), (1, (longest, 1, 8))):
        cache = {name: array.repeat(batch, 0) for name, array in empty_cache.items()}
        padding = np.array([0, *rng.integers(1, lengths[0] // 2, batch - 1)])
        for length, total in zip(lengths, np.cumsum(lengths), strict=True):
            mask = (np.arange(total) >= padding[:, None]).astype(np.int64)
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -length:]
            ids = rng.integers(3, VOCABULARY, (batch, length))
            feeds.append({"input_ids": ids, "attention_mask": mask, "position_ids": positions} | cache)
            cache = dict(zip(cache, step(feeds[-1])[1:], strict=True))
    return feeds


def voice(rng, batch, samples, rate, peak):
    """Harmonics of a gliding pitch, in bursts like syllables, over faint noise."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * rng.uniform(90, 240, (batch, 1)) * (time + 0.01 * np.sin(9 * time))
    wave = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 14)) * np.maximum(np.sin(17 * time), 0)
    wave += 0.003 * rng.standard_normal(wave.shape)
    return (peak * wave / np.abs(wave).max()).astype(np.float32)


def recordings_with_rates(rng):
    cases = (
        (1, 3200, 16000, 0.4),
        (2, 2400, 8000, 0.5),
        (1, 3000, 16000, 1.0),
        (24, 1600, 16000, 0.2),
        (1, 80000, 16000, 0.6),
        (2, 20000, 8000, 1.0),
    )
    return [{"audio": voice(rng, *case), "sample_rate": np.array(case[2])} for case in cases]


def pcm_recordings(rng):
    return [voice(rng, *shape, 16000, 12000).round() for shape in ((1, 1760), (2, 16000), (20, 1760), (1, 160000))]


def features_with_tasks(rng):
    cases = ((2, 2, 0), (1, 4, 1), (3, 1, 2), (4, 12, 0), (64, 3, 1), (200, 24, 2))
    return [
        {"features": rng.standard_normal((batch, 20), np.float32), "steps": np.array(steps), "task": np.array(task)}
        for batch, steps, task in cases
    ]


def channels_first(pictures):
    return np.stack(pictures).transpose(0, 3, 1, 2).astype(np.float32) / 255


def printed(rng, batch, height, width, size):
    pictures = [Image.new("RGB", (width, height), (245, 240, 230)) for _ in range(batch)]
    for picture in pictures:
        for top in range(4, height - size, 2 * size):
            line = " ".join(rng.choice(WORDS, width // size))
            ImageDraw.Draw(picture).text((6, top), line, (20, 20, 40), font_size=size)
    return channels_first(pictures) * 2 - 1


def pages(rng):
    return [printed(rng, *shape, size=16) for shape in ((1, 64, 96), (10, 32, 64), (1, 160, 736))]


def text_lines(rng):
    return [printed(rng, batch, 48, width, size=32) for batch, width in ((1, 160), (6, 96), (1, 1200))]


def scenes(rng):
    """Overlapping shapes of many sizes and colours."""

    def scene(height, width):
        picture = Image.new("RGB", (width, height), (120, 140, 160))
        for _ in range(40):
            corner = rng.integers(0, (width, height))
            box = [*corner, *(corner + rng.integers(4, width // 3, 2))]
            ImageDraw.Draw(picture).ellipse(box, tuple(rng.integers(0, 256, 3)))
        return picture

    shapes = ((1, 96, 96), (1, 320, 320), (10, 64, 64), (1, 192, 640))
    return [channels_first([scene(*size) for _ in range(batch)]) for batch, *size in shapes]


def file_contents(rng):
    """Magika reads the first and the last 1024 bytes of a file, and pads a short one with the token 256."""

    def tokens(kind):
        words = rng.choice(WORDS, rng.integers(8, 500)).tolist()
        content = (
            " ".join(words).encode(),
            json.dumps([{"name": word, "id": index} for index, word in enumerate(words)], indent=1).encode(),
            "".join(f"def f{index}(x):\n    return x + {word!r}\n\n" for index, word in enumerate(words)).encode(),
            "".join(f"{index},{word},{len(word)}\n" for index, word in enumerate(words)).encode(),
            base64.encodebytes(rng.bytes(5 * len(words))),
            rng.bytes(5 * len(words)),
        )[kind % 6]
        padding = [256] * (1024 - len(content))
        return [*content[:1024], *padding, *padding, *content[-1024:]]

    return [np.array([tokens(kind) for kind in range(batch)], np.int32) for batch in (2, 1, 18)]
