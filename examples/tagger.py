"""Tag each word of a sentence with a BiLSTM-CRF that reads its characters (Lample et al. 2016).

With no arguments it finds the people and places in made-up sentences. Their names are new each
time, so only their spelling and their neighbours tell what they are. Given files in CoNLL columns,
it learns whatever tags those hold.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tape import Graph, Tensor, nn, optim

Sentence = list[tuple[str, str]]  # words and their tags
PLOTS = "PER met PER in LOC", "the road to LOC is shut", "we wrote to PER", "LOC is proud of PER"
ENDINGS = {"PER": ["son", "ez", "ova"], "LOC": ["ton", "burg", "ia"]}


def made_up(rng: np.random.Generator) -> Sentence:
    """A name has one to three words, and just the last has a telling ending."""
    sentence = []
    for word in str(rng.choice(PLOTS)).split():
        if word not in ENDINGS:
            sentence.append((word, "O"))
            continue
        word = str(rng.choice(list(ENDINGS))) if rng.random() < 0.5 else word
        letters = rng.choice(list("aeioubdklmnrst"), (rng.integers(1, 4), 4))
        name = (" ".join(map("".join, letters)) + rng.choice(ENDINGS[word])).title().split()
        sentence += [(part, f"{'I' if i else 'B'}-{word}") for i, part in enumerate(name)]
    return sentence


def read(path: Path, column: int | None = None, encoding: str = "utf-8-sig") -> list[Sentence]:
    """A word on each line and a blank line after each sentence. `column` counts from 1."""
    is_conllu = path.suffix.lower() == ".conllu"
    word, tag = (1, (column or 4) - 1) if is_conllu else (0, (column or 0) - 1)
    sentences: list[Sentence] = [[]]
    width = 0
    for number, line in enumerate(path.read_text(encoding).split("\n"), start=1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences.append([])
        elif not (is_conllu and re.match(r"#|\d+[-.]\d", line)):  # a comment, or no plain word
            cells = re.split(r" *\t *" if "\t" in line.strip() else " +", line.rstrip().lstrip(" "))
            width = width or max(len(cells), tag + 1, 2)
            if len(cells) != width or not (cells[word] and cells[tag]):
                raise ValueError(
                    f"line {number} must have {width} columns, with tabs or spaces between them, "
                    f"and a word and a tag among them: {line[:60]!r}"
                )
            sentences[-1].append((cells[word], cells[tag]))
    if not width:
        raise ValueError("it holds no sentences")
    sentences = [sentence for sentence in sentences if sentence]
    if all(sentence[0][0] == "1" for sentence in sentences):
        raise ValueError("its first column numbers the words: end its name in .conllu")
    return sentences


def numbered(items: Iterable[str], start: int = 0) -> dict[str, int]:
    return {item: number for number, item in enumerate(sorted(set(items)), start)}


def padded(rows: list[list[int]]) -> tuple[np.ndarray, list[int]]:
    """Ids (T, B), and the lengths."""
    lengths = list(map(len, rows))
    T = max(lengths)
    return np.array([row + [0] * (T - len(row)) for row in rows]).T, lengths


class Tagger(nn.Module):
    def __init__(self, train: list[Sentence], H: int, rng: np.random.Generator) -> None:
        words, tags = zip(*[pair for sentence in train for pair in sentence], strict=True)
        self.words = numbered(map(str.lower, words), 1)  # 0 is for any other word
        self.chars, self.tags = numbered("".join(words), 1), numbered(tags)
        self.char_table = nn.Embedding(len(self.chars) + 1, H, rng=rng)
        self.word_table = nn.Embedding(len(self.words) + 1, H, sparse=True, rng=rng)
        nn.init.normal(self.word_table.weight, std=0.1, rng=rng)
        self.speller = nn.LSTM(H, H, bidirectional=True, rng=rng)
        self.reader = nn.LSTM(3 * H, H, bidirectional=True, rng=rng)
        self.read_out = nn.Linear(2 * H, len(self.tags), rng=rng)
        self.crf = nn.CRF(len(self.tags), rng=rng)

    def forward(self, g: Graph, batch: list[Sentence]) -> tuple[Tensor, list[int]]:
        """The scores (T, B, tags), and the lengths. Each distinct word is spelled once."""
        distinct = numbered(word for sentence in batch for word, _ in sentence)
        chars, sizes = padded([[self.chars.get(char, 0) for char in word] for word in distinct])
        _, (h, _) = self.speller(g, chars, lengths=sizes, table=self.char_table.weight)
        ids = np.array([self.words.get(word.lower(), 0) for word in distinct])
        if g.training:  # so that it learns what to do with words that it has not seen
            ids[g.rng.random(len(ids)) < 0.2] = 0
        vectors = g.concat([h[0], h[1], self.word_table(g, ids)])
        places, lengths = padded([[distinct[word] for word, _ in sentence] for sentence in batch])
        y, _ = self.reader(g, g.dropout(vectors[places], 0.25), lengths=lengths)
        return self.read_out(g, y), lengths

    def loss(self, g: Graph, batch: list[Sentence]) -> Tensor:
        scores, lengths = self(g, batch)
        tags, _ = padded([[self.tags[tag] for _, tag in sentence] for sentence in batch])
        return g.mean(self.crf(g, scores, tags, lengths))

    def predict(self, batch: list[Sentence]) -> list[list[str]]:
        names, paths = list(self.tags), self.crf.decode(*self(Graph(record=False), batch))
        return [[names[tag] for tag in path] for path in paths]


def main(argv: list[str] | None = None) -> float:
    """Returns the share of held-out words that get the right tag."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="?", type=Path)
    parser.add_argument("dev", nargs="?", type=Path, help="by default, the last tenth of train")
    parser.add_argument("--column", type=int, help="of the tags: the last, or 4 in a .conllu file")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name, least in ("column", 2), ("epochs", 1), ("hidden", 1), ("seed", 0):
        if vars(args)[name] is not None and vars(args)[name] < least:
            parser.error(f"--{name} must be at least {least}")

    def load(path: Path) -> list[Sentence]:
        try:
            return read(path, args.column, args.encoding)
        except UnicodeError as error:
            raise SystemExit(f"{path}: {error}. Name its encoding with --encoding") from None
        except (OSError, ValueError, LookupError) as error:
            raise SystemExit(f"{path}: {getattr(error, 'strerror', error)}") from None

    rng = np.random.default_rng(args.seed)
    train = load(args.train) if args.train else [made_up(rng) for _ in range(1000)]
    cut = len(train) * 9 // 10
    train, dev = (train, load(args.dev)) if args.dev else (train[:cut], train[cut:])
    if not train:
        raise SystemExit(f"{args.train} holds one sentence: put a blank line after each")

    model = Tagger(train, args.hidden, rng)
    adam = optim.Adam(model, lr=0.005)
    print(f"training on {len(train)} sentences, with the tags {' '.join(model.tags)[:200]}")
    for epoch in range(1, args.epochs + 1):
        order, total = rng.permutation(len(train)), 0.0
        for i in range(0, len(train), 16):
            batch = [train[at] for at in order[i : i + 16]]
            with Graph(rng=rng) as g:
                loss = model.loss(g, batch)
            g.backward(loss)
            adam.step()
            total += loss.item() * len(batch)
        print(f"epoch {epoch}  loss {total / len(train):.3f} for each sentence", flush=True)

    guesses = [tags for i in range(0, len(dev), 64) for tags in model.predict(dev[i : i + 64])]
    pairs = [list(zip(*both, strict=True)) for both in zip(dev, guesses, strict=True)]
    right = [tag == guess for sentence in pairs for (_, tag), guess in sentence]
    print(f"{np.mean(right):.1%} of {len(right)} held-out words get the right tag")
    for sentence in pairs[:3]:
        print(*[f"{word}/{guess}" for (word, _), guess in sentence])
    return float(np.mean(right))


if __name__ == "__main__":
    main()
