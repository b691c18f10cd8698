"""The rule for drafts was tuned on TUNING. Figures are from HELD_OUT, which has two prompts of each kind."""

TUNING = (
    "I have three free days in Lisbon in March and not much money. What should I do?",
    "My flatmate keeps leaving dishes in the sink. How do I bring it up without a row?",
    "Write a short bedtime story about a hedgehog who is afraid of autumn leaves.",
    "Write a Python function that merges overlapping intervals, with a docstring.",
    "In JavaScript, write a debounce helper and show how to use it on a search box.",
    "Fix the bug and explain it.\n\ndef mean(values):\n    total = 0\n"
    "    for i in range(1, len(values)):\n        total += values[i]\n    return total / len(values)",
    "Why is the sky blue by day and red at sunset?",
    "Explain how a hash table works to someone who has just begun to program.",
    "What is the difference between a stock and a bond?",
    "Summarise this notice in a paragraph.\n\nThe town library will close from 3 June to 28 July while its "
    "roof is replaced. Books that are on loan need not be returned until 5 August, and no fines will be "
    "charged. A van will stand in the market square on Tuesdays and Saturdays, where readers can collect "
    "books that they have ordered online. The children's reading hour moves to the primary school. The work "
    "costs 410,000 pounds, of which a heritage fund pays two thirds.",
)

HELD_OUT = {
    "chat": (
        "I start a new job on Monday and I am nervous. Have you any advice for the first week?",
        "I have eggs, rice, half a cabbage and some soy sauce. What can I cook tonight?",
    ),
    "code": (
        "Write a Python class for a least-recently-used cache with get and put methods.",
        "Write an SQL query that lists each customer's latest order, and explain how it works.",
    ),
    "explanation": (
        "How do vaccines teach the immune system to recognise a virus?",
        "Explain why central banks raise interest rates when inflation is high.",
    ),
    "summary": (
        "Summarise these minutes for someone who missed the meeting.\n\nPriya said that the new checkout "
        "page is two weeks late, because the payment provider changed its interface. Tom offered to move one "
        "engineer from search until it ships. Support has had 140 complaints about slow delivery in the "
        "north, and Ana will ask the carrier for a refund. The team agreed to drop the spring newsletter and "
        "to spend its budget on usability tests. The next meeting is on the 14th.",
        "Give the main points of this report.\n\nA three-year survey of forty ponds found that frogs have "
        "returned to those where farmers left a strip of rough grass at least five metres wide. Ponds beside "
        "ploughed fields had a third as many tadpoles, and more nitrate in their water. Shade mattered less "
        "than the authors expected. They warn that two of the summers were unusually wet, and recommend "
        "that grants reward the width of a strip and not its length.",
    ),
}
