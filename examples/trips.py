"""The manual's worked examples. Run it to write questions.jsonl for GRPO, and pairs.jsonl for DPO.

Each record tells of a trip between two cities, and asks for one of them. `right_city` is GRPO's reward.
"""

import json
import random
from pathlib import Path

NAMES = ["Maria", "Tom", "Aisha", "Chen", "Lars", "Priya", "Omar", "Elena", "Kofi", "Yuki", "Noah", "Ines"]
CITIES = [
    *("Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Rome", "Delhi", "Berlin", "Madrid", "Dublin", "Vienna", "Athens"),
    *("Lisbon", "Sydney", "Boston", "Nairobi", "Seoul", "Prague", "Havana", "Toronto", "Denver", "Lagos", "Geneva"),
]
STORIES = [
    "{name} flew from {start} to {end}.",
    "{name} came to {end} from {start}.",
    "{name} left {start} on Monday and reached {end} on Friday.",
    "{name} arrived in {end} after a long journey from {start}.",
]
QUESTIONS = {"start": "Where did the trip begin?", "end": "Where did the trip end?"}


def right_city(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """1 for a reply that names the right city and no other."""
    named = [[city for city in CITIES if city in reply] for reply in completions]
    return [float(cities == [right]) for cities, right in zip(named, answer, strict=True)]


def trips(count: int) -> list[tuple[str, str, str]]:
    """Each is a question, its answer, and the other city. No two have the same question."""
    chance = random.Random(0)
    found: dict[str, tuple[str, str, str]] = {}
    while len(found) < count:
        cities = dict(zip(QUESTIONS, chance.sample(CITIES, 2), strict=True))
        asked, other = chance.sample(list(QUESTIONS), 2)
        question = f"{chance.choice(STORIES).format(name=chance.choice(NAMES), **cities)} {QUESTIONS[asked]}"
        found[question] = question, cities[asked], cities[other]
    return list(found.values())


def write(folder: Path, count: int = 2000) -> None:
    with (folder / "questions.jsonl").open("w") as questions, (folder / "pairs.jsonl").open("w") as pairs:
        for question, right, wrong in trips(count):
            print(json.dumps({"question": f"{question} Name only that city.", "answer": right}), file=questions)
            print(json.dumps({"question": question, "chosen": f"In {right}.", "rejected": f"In {wrong}."}), file=pairs)


if __name__ == "__main__":
    write(Path())
