"""Prompts to measure acceptance on. No head is trained on them, or on their wording."""

PROMPTS = [
    "Why is the sky blue?",
    "Implement a stack in JavaScript with push, pop and peek.",
    "A shop sells pens at 3 for $2. What do 15 pens cost?",
    "Draft a polite note asking my landlord to fix the heating.",
    "Who was Marie Curie, and what did she discover?",
    "Compare renting a flat with buying one.",
    "Tell me a joke about penguins, then say why it is funny.",
    "I have eggs, rice and peas. Suggest a dinner.",
    "Translate into French: the museum opens at nine on Sundays.",
    "What does the SQL keyword HAVING do?",
    "Continue this tale: the lighthouse keeper had not spoken in years.",
    "Name three things to see in Tokyo.",
    "My laptop will not turn on. Any ideas?",
    "Is a tomato a fruit or a vegetable?",
    "Define irony, with an example.",
    "What caused the First World War?",
]
