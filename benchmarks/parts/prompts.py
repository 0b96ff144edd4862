"""Requests such as people send to an assistant. Each is answered at some length."""

CHAT = [
    "My sourdough keeps coming out dense and flat. What am I most likely doing wrong?",
    "Explain to a twelve-year-old why we have seasons.",
    "Write a polite email to my landlord asking for the heating to be repaired before the "
    "weekend. It has been broken since Monday and I have already phoned twice.",
    "I have three days in Lisbon in November, a small budget and a bad knee. How should I spend "
    "them?",
    "What is the difference between an index fund and an actively managed fund, and which suits "
    "someone who is just starting to save?",
    "Tell me a short story about a night-shift baker who finds a key in a sack of flour.",
    "Our team misses most of its deadlines, although everybody works hard. I am the new manager. "
    "What questions should I ask in my first week?",
    "Why did the Western Roman Empire fall while the Eastern one lasted another thousand years?",
]

CODE = [
    "Write a Python function that reads a CSV file of orders with the columns customer, quantity "
    "and price, and returns the five customers who spent the most.",
    "Implement a debounce function in JavaScript, with a way to cancel a pending call.",
    "Given the tables employees(id, name, department_id, salary) and departments(id, name), write "
    "an SQL query for the best paid employee of each department, and explain it.",
    "Write a Bash script that compresses every .log file older than a week in a given directory, "
    "and prints how much space that saved.",
    "Write a C function that reverses a singly linked list in place, and a main that tests it.",
    "This function should return the median, but it is wrong for some lists. Fix it and add "
    "tests.\n\ndef median(values):\n    middle = len(values) // 2\n    return values[middle]",
    "Write a small HTTP server in Go with a /health route that returns JSON, and log each request.",
    "Implement an LRU cache in Java with get and put in constant time.",
]
