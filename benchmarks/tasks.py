"""Small tasks with one right answer, made from patterns, and general questions for a tuned model to keep."""

import calendar
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Example = tuple[str, str]

NAMES = ["Ada", "Bruno", "Carla", "Dmitri", "Esme", "Farid", "Greta", "Hugo", "Ines", "Keiko", "Olga", "Yusuf"]
MONTHS = list(calendar.month_name)[1:]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DRINKS = ["latte", "espresso", "mocha", "green tea", "cappuccino", "hot chocolate"]
ROOMS = ["kitchen", "bedroom", "garage", "hall", "office", "attic", "cellar", "porch"]
THINGS = ["soup", "room", "film", "jacket", "novel", "concert", "sofa", "tour", "haircut", "pizza", "course", "bicycle"]
VERDICTS = {
    "positive": ["was wonderful", "made my day", "is worth every penny", "beat my hopes", "was a delight"],
    "negative": ["was dreadful", "let me down", "is a waste of money", "ruined my evening", "was a mess"],
    "neutral": ["came on Monday", "is the blue one", "was as described", "is listed online", "was booked by my aunt"],
}
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the largest planet in the solar system?": "jupiter",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "vinci",
    "How many days are there in a week?": "seven|7",
    "How many legs does a dog have?": "four|4",
    "What is 2 + 2?": "four|4",
    "What colour is the sky on a clear day?": "blue",
    "What is the chemical formula of water?": "h2o",
    "Which ocean is the largest?": "pacific",
    "On which continent is Egypt?": "africa",
    "What language is spoken in Brazil?": "portuguese",
    "What do bees make?": "honey",
    "What is the opposite of hot?": "cold",
    "Name the first president of the United States.": "washington",
    "In which country is Rome?": "italy",
    "What gas do plants take in?": "carbon dioxide|co2",
    "What is the tallest mountain on Earth?": "everest",
    "Which organ pumps the blood?": "heart",
}


def orders(draws: random.Random) -> Example:
    name, drink, size = draws.choice(NAMES), draws.choice(DRINKS), draws.choice(["small", "medium", "large"])
    count, away = draws.randint(1, 9), draws.random() < 0.5
    many, where = (
        draws.choice([count, NUMBERS[count]]),
        draws.choice([", to go", ", takeaway"] if away else ["", ", for here"]),
    )
    forms = [f"{many} {size} {drink} for {name}{where}", f"It's {name}. I'd like {many} {drink}, {size}{where}"]
    forms += [f"{drink} x {many}, make it {size}{where}. Name is {name}"]
    return draws.choice(forms), json.dumps({"name": name, "drink": drink, "size": size, "count": count, "away": away})


def dates(draws: random.Random) -> Example:
    year, month, day = draws.randint(1950, 2039), draws.randint(1, 12), draws.randint(1, 28)
    name = draws.choice([MONTHS[month - 1], MONTHS[month - 1][:3]])
    written = draws.choice([f"{day} {name} {year}", f"{name} {day}, {year}", f"{day}.{month}.{year}"])
    form = draws.choice(["Signed on {}.", "The lease ends {}", "{} was the date of the survey", "Born {} in Leeds"])
    return form.format(written), f"{year}-{month:02}-{day:02}"


def commands(draws: random.Random) -> Example:
    room, level, on = draws.choice(ROOMS), draws.randint(15, 28), draws.choice(["on", "off"])
    minutes, manner = draws.randint(2, 90), draws.choice(["", "please ", "could you ", "now "])
    asked, call = draws.choice(
        [
            ([f"turn {on} the {room} light", f"switch the lamp {on} in the {room}"], f"light({room}, {on})"),
            ([f"heat the {room} to {level}", f"make it {level} degrees in the {room}"], f"heating({room}, {level})"),
            ([f"wake me in {minutes} minutes", f"start a {minutes} minute timer"], f"timer({minutes})"),
            ([f"lock the {room} door", f"secure the {room}"], f"lock({room})"),
        ]
    )
    return manner + draws.choice(asked), call


def reviews(draws: random.Random) -> Example:
    label, lead = draws.choice(list(VERDICTS)), draws.choice(["The", "Well, the", "Honestly, the", "My", "Our"])
    text = f"{lead} {draws.choice(THINGS)} {draws.choice(VERDICTS[label])}."
    return text + draws.choice(["", f" - {draws.choice(NAMES)}"]), label


# Each task and its system prompt. The defaults were fitted on the first two, and not on the others.
TASKS: dict[str, tuple[Callable[[random.Random], Example], str]] = {
    "orders": (orders, "Write the order as JSON."),
    "dates": (dates, ""),
    "commands": (commands, "You control a house. Answer with one call."),
    "reviews": (reviews, ""),
}


def chat(prompt: str, answer: str, system: str = "") -> dict[str, Any]:
    turns = {"system": system, "user": prompt, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def write(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_task(name: str, folder: Path, count: int, tested: int) -> tuple[Path, Path]:
    """A file to train on, and one to test on that shares no prompt with it."""
    (make, system), draws = TASKS[name], random.Random(0)
    test: dict[str, str] = {}
    while len(test) < tested:
        test.update([make(draws)])
    train: list[Example] = []
    while len(train) < count:
        train += [example for example in [make(draws)] if example[0] not in test]
    files = {folder / f"{name}-{count}.jsonl": train, folder / f"{name}-held.jsonl": list(test.items())}
    first, second = (write(path, [chat(*each, system) for each in examples]) for path, examples in files.items())
    return first, second


def pairs(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Replies to reviews, of which the rejected one has a needless apology."""
    draws, found = random.Random(seed), []
    for _ in range(count):
        text, label = reviews(draws)
        reply = draws.choice(["Thank you for your {} review.", "That sounds {} to me.", "I would call this {}."])
        excuse = draws.choice(["I am only a language model, but: ", "Sorry, I cannot be sure. ", "I apologize. "])
        found.append({"prompt": text, "chosen": reply.format(label), "rejected": excuse + reply.format(label)})
    return found


def known(replies: list[str], questions: dict[str, str] = QUESTIONS) -> set[str]:
    """The questions whose replies hold the right word, in prose rather than in the form of a task's answers."""
    return {
        question
        for (question, word), reply in zip(questions.items(), replies, strict=True)
        if re.search(rf"\b({word})\b", reply, re.IGNORECASE) and not re.match(r"\s*(\{|\w+\()", reply)
    }
