"""PyTorch modules with control flow, which export to If and Loop nodes. build_blind.py exports them."""

import torch
from torch import nn

from tests.benchmarks.blind_inputs import VOCABULARY


class Tagger(nn.Module):
    """A recurrent tagger: a Loop over tokens that halves its state at each separator, then a Viterbi Loop."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.emit = nn.Embedding(VOCABULARY, 32), nn.LayerNorm(32), nn.Linear(32, 9)
        self.gate, self.update = nn.Linear(64, 32), nn.Linear(64, 32)
        self.transitions = nn.Parameter(torch.randn(9, 9))

    def forward(self, tokens, lengths):
        embedded = self.embed(tokens)
        state = torch.zeros(tokens.size(0), 32)
        states = []
        for time in range(tokens.size(1)):
            both = torch.cat([embedded[:, time], state], 1)
            gate = torch.sigmoid(self.gate(both) + 1.0)
            updated = gate * state + (1.0 - gate) * torch.tanh(self.update(both))
            separators = (tokens[:, time] == 2).unsqueeze(1)
            if bool(separators.any()):
                updated = torch.where(separators, self.norm(updated) * 0.5, updated)
            state = torch.where((lengths > time).unsqueeze(1), updated, state)
            states.append(state)
        emissions = self.emit(torch.stack(states, 1))
        scores = emissions[:, 0]
        for time in range(1, tokens.size(1)):
            best = (scores.unsqueeze(2) + self.transitions).max(1)[0] + emissions[:, time]
            scores = torch.where((lengths > time).unsqueeze(1), torch.log_softmax(best, 1), scores)
        return emissions, scores


class Enhancer(nn.Module):
    """A speech model that branches on the sample rate and on clipping, and takes long recordings in chunks."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv1d(1, 24, 80, 40, 20), nn.Conv1d(1, 24, 160, 80, 40)
        self.mix, self.norm = nn.Conv1d(24, 24, 5, padding=2), nn.LayerNorm(24)
        self.query, self.key, self.value = nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 24)

    def attend(self, frames):
        normed = self.norm(frames)
        weights = torch.softmax(self.query(normed) @ self.key(normed).transpose(1, 2) * 0.6, 2)
        return frames + weights @ self.value(normed)

    def forward(self, audio, sample_rate):
        peak = audio.abs().max()
        if bool(peak > 0.99):
            audio = torch.tanh(audio / peak * 1.5) * 0.8
        if bool(sample_rate == 8000):
            features = torch.log(self.narrow(audio.unsqueeze(1)) ** 2 + 0.01) * 0.5
        else:
            features = torch.log1p(self.wide(audio.unsqueeze(1)).abs() * 10.0)
        frames = nn.functional.leaky_relu(self.mix(features), 0.1).transpose(1, 2)
        if frames.size(1) > 300:
            result = self.attend(frames[:, :100])
            for chunk in range(1, (frames.size(1) + 99) // 100):
                window = frames[:, chunk * 100 - 20 : chunk * 100 + 100]
                result = torch.cat([result, self.attend(window)[:, 20:]], 1)
        else:
            result = self.attend(frames)
        return result


class Router(nn.Module):
    """A Loop whose trip count is an input, batch statistics for large batches only, and a head for each task."""

    def __init__(self):
        super().__init__()
        self.stem, self.up, self.down = nn.Linear(20, 48), nn.Linear(48, 96), nn.Linear(96, 48)
        self.norm, self.late = nn.LayerNorm(48), nn.Linear(48, 48)
        self.classify, self.tag, self.embed = nn.Linear(48, 12), nn.Linear(48, 12), nn.Linear(48, 12)

    def forward(self, features, steps, task):
        hidden = self.stem(features)
        if features.size(0) >= 16:
            centered = hidden - hidden.mean(0, keepdim=True)
            hidden = centered / torch.sqrt((centered * centered).mean(0, keepdim=True) + 0.001)
        for step in range(int(steps)):
            hidden = hidden + 0.5 * self.down(nn.functional.gelu(self.up(self.norm(hidden))))
            if step >= 6:
                hidden = hidden * 0.9 + torch.tanh(self.late(hidden))
        if bool(task == 0):
            scores = torch.softmax(self.classify(hidden) / 0.7, 1)
        elif bool(task == 1):
            scores = torch.sigmoid(self.tag(torch.relu(hidden)) - 0.5)
        else:
            scores = nn.functional.normalize(self.embed(hidden), dim=1)
        return scores
