"""Prompts to train a head on, when the user has none of their own."""

import random
from itertools import product

_SUBJECTS = """\
volcanoes, the printing press, inflation, photosynthesis, jazz, sleep, ancient Egypt, the \
internet, electric cars, democracy, black holes, gardening, chess, the immune system, remote \
work, whales, the Cold War, baking bread, machine learning, climate change, learning a \
language, friendship, football, the moon landing, recycling, saving money, databases, \
earthquakes, meditation, coffee, city planning, evolution, photography, running, public \
speaking, computer networks, the oceans, the French Revolution, probability, cats, renewable \
energy, libraries, nutrition, small businesses"""
_ASKS = (
    "Explain {} to a beginner.",
    "Write a short story that involves {}.",
    "Give me five facts about {}.",
    "What do people often get wrong about {}, and why?",
    "Write an email inviting a colleague to a talk on {}.",
    "I want to learn about {}. Where should I start?",
    "Summarise the history of {} in one paragraph.",
    "What are the benefits and the drawbacks of {}?",
    "Write a poem about {}.",
    "How might {} change in the next fifty years?",
)
_TASKS = """\
reverses a string, merges two sorted lists, counts the words in a file, checks for a prime \
number, parses a date, flattens a nested list, finds duplicates in a list, fetches a web page, \
transposes a matrix, validates an email address, computes a moving average, walks a tree, reads \
a CSV file, does a binary search, converts Celsius to Fahrenheit, implements a queue, retries \
on failure"""
_CODE_ASKS = (
    "Write a Python function that {}.",
    "Write a JavaScript function that {}, and explain it.",
    "How would you test a program that {}?",
    "Show me a C++ program that {}.",
)


def default_prompts() -> list[str]:
    pairs = [*product(_ASKS, _SUBJECTS.split(", ")), *product(_CODE_ASKS, _TASKS.split(", "))]
    random.Random(0).shuffle(pairs)
    return [ask.format(subject) for ask, subject in pairs]
