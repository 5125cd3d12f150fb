"""BERT's WordPiece tokenizer, keeping track of which word of the text each piece came from."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import punctuation

LONGEST_WORD = 100  # characters; a longer word is one unknown piece
# Ideographs, which are written without spaces and so count as a word each.
IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


@dataclass
class Word:
    text: str  # as it was typed, without control characters
    ids: list[int]


class WordPiece:
    def __init__(self, vocabulary: Path, lower_case: bool = True) -> None:
        pieces = vocabulary.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        self.ids = {piece: number for number, piece in enumerate(pieces)}
        if missing := [name for name in ("[PAD]", "[UNK]", "[CLS]", "[SEP]") if name not in self.ids]:
            raise ValueError(f"{vocabulary} is not a BERT vocabulary: it has no line {missing[0]}")
        self.lower_case = lower_case

    def words(self, text: str) -> list[Word]:
        """The words and punctuation marks of `text`. Something like "[SEP]" in it is just text."""
        return [Word(typed, self._pieces(plain)) for typed, plain in self._split(text) if plain]

    def encode(self, words: list[Word]) -> list[int]:
        return [self.ids["[CLS]"], *(piece for word in words for piece in word.ids), self.ids["[SEP]"]]

    def _split(self, text: str) -> Iterator[tuple[str, str]]:
        """Each word as typed and as normalised."""
        typed = plain = ""
        for character in text:
            if character not in "\t\n\r" and is_invisible(character):
                continue
            normal = self._normalised(character)
            if character.isspace() or any(map(stands_alone, normal)):
                yield typed, plain
                yield character, normal.strip()
                typed = plain = ""
            else:
                typed, plain = typed + character, plain + normal
        yield typed, plain

    def _normalised(self, character: str) -> str:
        if not self.lower_case:
            return character
        parts = unicodedata.normalize("NFD", character)
        return "".join(part for part in parts if unicodedata.category(part) != "Mn").lower()

    def _pieces(self, word: str) -> list[int]:
        """Take the longest known piece, again and again."""
        ids, start = [], 0
        while start < len(word) <= LONGEST_WORD:
            prefix = "##" if start else ""
            end = next((end for end in range(len(word), start, -1) if prefix + word[start:end] in self.ids), None)
            if end is None:
                break
            ids.append(self.ids[prefix + word[start:end]])
            start = end
        return ids if start == len(word) else [self.ids["[UNK]"]]


def is_invisible(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co", "Cs")


def stands_alone(character: str) -> bool:
    if character in punctuation or unicodedata.category(character).startswith("P"):
        return True
    return any(first <= ord(character) <= last for first, last in IDEOGRAPHS)
