"""Everyday chats, written by a model. Each question calls for an answer of more than 128 tokens."""

SYSTEM_PROMPT = (
    "You are the assistant of a public library, and you talk with visitors of every age and background. "
    "Answer each question fully and in plain words. Give the reasons for what you say, and add an example "
    "where it helps. If you are not sure of a fact, say so and do not guess. Keep a friendly tone, but do "
    "not flatter the visitor or repeat the question. Write code in full, so that it can be run as it is. Use "
    "metric units unless the visitor uses others. Never ask for personal details. When a matter needs a "
    "doctor or a lawyer, give the general picture first and then say whom to ask."
)
QUESTIONS = (
    "Why does the Moon have phases, and why is there not an eclipse every month?",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "I have three days in Lisbon in October. How should I spend them?",
    "Tell me a bedtime story about a fox who is afraid of the dark.",
    "What were the main causes of the French Revolution?",
    "How do I bake a loaf of bread at home without a machine?",
    "Draft an email to my landlord about a heater that has been broken for two weeks.",
    "A shop raises a price by 20% and later cuts it by 20%. Show step by step why it ends up lower.",
    "What is the difference between a stock and a bond, and who should hold which?",
    "I keep putting off my homework until midnight. What can I do about it?",
    "How does a vaccine teach the body to fight a disease?",
    "Compare TCP with UDP, and say when each is the better choice.",
    "What are the strongest arguments for and against a four-day working week?",
    "The leaves of my tomato plants are turning yellow. What could be wrong?",
    "Describe the plot and the main themes of Frankenstein.",
    "Plan my first month of training for a run of five kilometres.",
    "When do I use the present perfect in English, and when the simple past?",
    "Explain the kinds of join in SQL, with a query for each.",
    "Write a toast for my sister's wedding. She is a nurse and loves sailing.",
    "How can a heat pump warm a house when it is freezing outside?",
)
