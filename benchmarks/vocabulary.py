"""Choose the words that `name --auto` suggests, and write them and their vectors into the package.

    python -m benchmarks.vocabulary WORDNET

WORDNET is the directory of WordNet 3.0's `data.noun` and `index.noun`. A noun is taken if its first sense is
something that can be seen, and it is common. No word is added or left out for the sake of a test set.
"""

import re
from collections import Counter
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import save_file
from wordfreq import zipf_frequency

from commonsight.settings import RuntimeSettings
from commonsight.storage.weights import create_siglip
from commonsight.vision.encoders import siglip

# WordNet's lexicographer files, and how many single words each gives.
WORD_QUOTAS = {"05": 620, "06": 1_500, "08": 40, "13": 330, "17": 150, "20": 300, "27": 80}
MAX_COMPOUNDS = 500
# WordNet files people and printed matter among words that make poor or offensive names.
EXTRA_WORDS = (
    "person, face, crowd, child, baby, text, document, invoice, screenshot, logo, cartoon, chart, diagram, "
    "map, poster, sign, city, field, farmland, park, countryside, food, flower, fruit, texture, pattern"
)
OFFENSIVE_WORDS = {
    "ass",
    "bitch",
    "booby",
    "cock",
    "coon",
    "dike",
    "dyke",
    "jackass",
    "pussy",
    "tit",
    "dildo",
    "faggot",
}
MAX_ZIPF_FREQUENCY = 5.5  # a word of this Zipf frequency mostly means something else


def select_nouns(wordnet: Path) -> tuple[list[str], list[str]]:
    """Return the single words, and the compounds that occur in tagged text or have several hyponyms."""
    senses, proper_names = {}, set()
    for line in (wordnet / "data.noun").read_text().splitlines():
        proper_names.update(word.lower() for word in re.findall(r" ([A-Z][a-z]+) \d", line.partition("|")[0]))
        if not line.startswith(" ") and " @i " not in line and " ;u " not in line:  # No names, and no slang.
            offset, lexical_file, _, count, *rest = line.split()
            senses[offset] = lexical_file, rest[: 2 * int(count, 16) : 2], line.count(" ~ ")
    non_noun_counts = {
        line.split()[0]: int(line.split()[5 + int(line.split()[3])])
        for name in ("index.verb", "index.adj")
        for line in (wordnet / name).read_text().splitlines()
        if not line.startswith(" ")
    }
    singles, compounds = [], []
    for line in (wordnet / "index.noun").read_text().splitlines():
        word, _, _, pointers, *rest = line.split() if not line.startswith(" ") else ("", "", "", "0")
        if not re.fullmatch(r"[a-z]{3,}(_[a-z]{2,})?", word):
            continue
        tagged_count, *offsets = rest[int(pointers) + 1 :]
        if word in OFFENSIVE_WORDS or (word in proper_names and not int(tagged_count)):
            continue
        lexical_file, spellings, hyponym_count = next(
            (senses[offset] for offset in offsets if offset in senses), ("", [], 0)
        )
        if (
            lexical_file in WORD_QUOTAS
            and word in spellings[:2]
            and non_noun_counts.get(word, 0) <= int(tagged_count)
        ):
            word = word.replace("_", " ")
            frequency = zipf_frequency(word, "en")
            if " " not in word and frequency < MAX_ZIPF_FREQUENCY:
                singles.append((frequency, word, lexical_file))
            elif (
                " " in word
                and (int(tagged_count) or hyponym_count >= 2)
                and frequency > 3
                and lexical_file != "27"
            ):
                compounds.append((int(tagged_count) + min(hyponym_count, 4) / 2, word))
    counts_by_file, selected_words = Counter(), []
    for _, word, lexical_file in sorted(singles, reverse=True):
        counts_by_file[lexical_file] += 1
        if counts_by_file[lexical_file] <= WORD_QUOTAS[lexical_file]:
            selected_words.append(word)
    return selected_words, [word for _, word in sorted(compounds, reverse=True)[:MAX_COMPOUNDS]]


@click.command(help=__doc__)
@click.argument("wordnet", type=click.Path(exists=True, path_type=Path))
def main(wordnet: Path) -> None:
    singles, compounds = select_nouns(wordnet)
    words = sorted({*singles, *compounds, *EXTRA_WORDS.split(", ")})
    # A compound's frequency is estimated from its parts, and is far too high.
    words.sort(key=lambda word: 1.0 * (" " in word) - zipf_frequency(word, "en"))
    directory = Path(siglip.__file__).parent
    (directory / "vocabulary.txt").write_text("".join(f"{word}\n" for word in words), "utf-8")
    vectors = create_siglip(RuntimeSettings()).encode_text(words)
    levels = np.rint(127 * vectors / np.abs(vectors).max(axis=1, keepdims=True))
    save_file({"vectors": levels.astype(np.int8)}, directory / "vocabulary.safetensors")


if __name__ == "__main__":
    main()
