"""The built-in prompts to train on: every task about every topic."""

import itertools
import random

_TASKS = """Explain {} to a child.
Write a short story about {}.
List five facts about {}.
What are the pros and cons of {}?
Write an email to a colleague about {}.
How can I learn more about {}?
Summarise the history of {}.
Why do people care about {}?
Write a Python program that has to do with {}.
Make up a maths problem about {}, and solve it step by step.
What mistakes do beginners make with {}?
Write a poem about {}.
I am worried about {}. What should I do?
Describe {} in one paragraph.
Give me a plan for a week of {}.
How does {} work?""".splitlines()

_TOPICS = """
volcanoes, chess, sleep, electric cars, baking bread, the Roman Empire, databases, jazz, vaccines,
gardening, inflation, black holes, running, recycling, machine learning, friendship, coffee,
the internet, democracy, photography, earthquakes, saving money, bees, public speaking,
the human heart, sorting lists, camping, climate change, fractions, remote work, ancient Egypt,
dogs, painting, gravity, passwords, job interviews, rivers, yoga, trains, genetics, video games,
starting a business, libraries, solar power, football, web servers, learning Spanish, the Moon,
nutrition, probability, bridges, stress, forests, the printing press, moving house, text files,
insurance, theatre, batteries, farming"""


def default_prompts() -> list[str]:
    """In a fixed, shuffled order, so that any first few are varied."""
    topics = [topic.strip() for topic in _TOPICS.split(",")]
    prompts = [task.format(topic) for task, topic in itertools.product(_TASKS, topics)]
    return random.Random(0).sample(prompts, len(prompts))
