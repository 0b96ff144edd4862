"""The openings of the text that a model writes for its own calibration.

A matrix is rounded carelessly in the directions that the text never excites, so the aim is range:
of subjects, registers, scripts and markup. Nothing depends on what the model writes being true.
"""

# ruff: noqa: RUF001

from typing import Any

from text_generation_server.quantize.records import Chat

_PROSE = (
    "The Battle of Lepanto (7 October 1571) was a naval engagement in which",
    "Marie Tharp (1920-2006) was an American geologist. Born in Ypsilanti, Michigan, she",
    "The snow leopard (Panthera uncia) is a large cat native to",
    "Geography\n\nThe district covers 1,482 km2 (572 sq mi), and is bordered by",
    "Reception\n\nThe album was released in March 1994, and critics",
    "In the second half of the season the club won 11 of its 19 matches, including",
    "LONDON, May 12 - Shares fell sharply on Tuesday after the central bank",
    "Police said on Friday that the storm had",
    '"You can\'t stay here," she whispered. He looked at the door, and',
    "It was late in the autumn of that year, and my uncle, who had never been",
    "The fog comes down on the harbour wall,\nAnd",
    "ok so this is probably a dumb question lol but my landlord just",
    "2 out of 5 stars. I really wanted to like this, but",
    "Subject: Re: Q3 budget\n\nHi all,\n\nFollowing up on",
    "12.3 Limitation of Liability. (a) To the extent permitted by law,",
    "Abstract. Background: In a randomised trial of 412 patients (mean age 61.4),",
    "Ingredients\n\n- 250 g plain flour\n- 2 tbsp",
    "INTERVIEWER: And what happened after that?\nWITNESS: Well, um, we",
    "| Country | Capital | Population | Currency |\n|---|---|---|---|\n| Peru |",
    "The cathedral's nave, rebuilt after the fire of 1188, is",
    "Kant's objection to the argument rests on",
    "To replace the filter, first disconnect the power supply (see Fig. 4). Then",
    "After the treaty of 1815 the duchy passed to his nephew, who",
    "The second season opens with Nora's return to Chicago, where",
    "She joined the faculty in 1974, and is best known for",
    "The bridge was closed in 2009, when inspectors found",
    "In the Song dynasty, poets and officials such as",
    "The virus spreads mainly through",
    "The expedition left Hobart on 2 December with 31 men, and",
    "Critics of the policy, among them Senator Alvarez, argued that",
    "According to the legend, the goddess",
    "The engine was replaced in later models by a",
    "Players explore the islands on foot, and the story",
    "Most of the rock in the valley was laid down during the",
    "The film was shot in Morocco in 1961, and its cast included",
    "The genus was named in 1824 by the Swedish botanist",
    "The line runs north from Carlisle through",
    "At the 1988 Summer Olympics in Seoul, the team, coached by",
    "The king's forces, led by the Earl of",
    "Its best-known alumni include the novelist",
    "The symphony was first performed in Vienna under",
    "The company was founded in Osaka in 1918, and later bought",
)
_CODE = (
    'import os\nimport re\n\n\nclass Cache:\n    """',
    "    def _parse_args(self, argv, strict=False):\n        if not",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "template <typename T>\nclass RingBuffer {\n public:",
    "export async function fetchUser(id: string): Promise<",
    "package main\n\nimport (\n\t",
    "impl<'a> Iterator for Tokens<'a> {\n    type Item =",
    "@Override\n    public boolean equals(Object other) {",
    "SELECT c.name, SUM(o.total) AS",
    "#!/bin/bash\nset -euo pipefail\n\nfor",
    '<!DOCTYPE html>\n<html lang="en">\n<head>',
    '{"id": 4821, "created_at": "2021-03-14T09:26:53Z", "items": [{',
    "services:\n  db:\n    image:",
    'Traceback (most recent call last):\n  File "',
    "from collections import defaultdict\nfrom functools import wraps\n\nfrom .",
    "import numpy as np\nimport pandas as pd\n\ndf = pd.read_csv(",
    "class Session(Base):\n    def __init__(self, *args, **kwargs):\n        super().",
    "        try:\n            value = self._lookup(key)\n        except KeyError:\n",
    "        # The header may be missing if the client",
    "def test_rejects_empty_name(client, monkeypatch):\n    response =",
    "    @property\n    def is_expired(self) -> bool:\n",
    "async def handle(request):\n    async with",
    "            raise ValueError(\n                f",
    "__all__ = [",
    "const [items, setItems] = useState([]);\n  useEffect(() => {",
    "\tif err != nil {\n\t\treturn nil, fmt.Errorf(",
    "/*\n * Returns the number of bytes written, or",
    "diff --git a/src/server.js b/src/server.js\n",
    "## Installation\n\nRun the following, and then set",
    "using System.Linq;\n\nnamespace Billing\n{",
)
_MATHEMATICS = (
    "\\begin{theorem} Let $f\\colon [a,b] \\to \\mathbb{R}$ be continuous. Then",
    "Problem 7. Solve 3x^2 - 14x + 8 = 0.\nSolution.",
    "The energy of the n-th level is E_n = ħω(n + 1/2), where",
)
_OTHER_LANGUAGES = (
    "Die Stadt liegt am Ufer des Flusses und wurde im Jahr 1248 erstmals erwähnt. Während des",
    "Als er am nächsten Morgen aufwachte, wusste er nicht mehr, wo er war. „Warum",
    "Le gouvernement a annoncé mercredi qu'il présenterait une réforme des retraites. Selon",
    "La economía de la región depende sobre todo de la agricultura y del turismo, aunque en los",
    "Nel corso del Quattrocento la città divenne uno dei centri più importanti della",
    "A pesquisa mostrou que a maioria dos brasileiros não tem acesso a",
    "Het is niet altijd gemakkelijk om een goede school voor je kind te kiezen, want",
    "W ubiegłym roku liczba mieszkańców miasta wzrosła, ponieważ",
    "Bu yıl üniversiteye başlayan öğrencilerin çoğu",
    "Pemerintah daerah akan membangun jembatan baru untuk",
    "В начале двадцатого века город стал крупным промышленным центром, и",
    "随着经济的发展，越来越多的人开始关注环境问题。",
    "昨日は雨が降っていたので、家で本を読みました。",
    "서울은 대한민국의 수도이며",
    "تعتبر اللغة العربية من أكثر اللغات",
    "भारत एक विशाल देश है जहाँ",
)
_QUESTIONS = (
    "Why is the sky red at sunset?",
    "hey, how's it going? i had a rough day",
    "Plan three days in Kyoto on a small budget.",
    "Write a short story about a lighthouse keeper who is afraid of water.",
    "Write a polite email that asks for a deadline to be moved.",
    "Compare renting and buying a home, as a table.",
    "What caused the fall of the Ottoman Empire?",
    "I get headaches every afternoon. What could be the reason?",
    "Give me ten names for a bakery, each with a slogan.",
    "Pretend that you are a pirate, and explain inflation to me.",
    "Correct the grammar, and explain each change: Me and him has went to the shop yesterday.",
    'Is this review positive or negative, and why? "The battery died in a week. Great."',
    "Summarize this in one line: The council voted 7 to 2 to close the bridge until June.",
    "Extract the fields as JSON: Order 5512, two lamps at $39.90 each, shipped on 4 April.",
    "Write a Python function that merges overlapping intervals, with tests.",
    "Why does this print undefined?\n```js\nconst f = () => { a: 1 };\nconsole.log(f());\n```",
    "How do I undo my last git commit without losing the changes?",
    "A train covers 180 km in 2 h 15 min. What is its mean speed? Think step by step.",
    "Prove that the square root of 2 is irrational.",
    "Which is a mammal?\nA. Shark\nB. Dolphin\nC. Trout\nD. Squid\nExplain your answer.",
    "Translate into German and into Spanish: We will meet at the station tomorrow morning.",
    "Peux-tu m'expliquer en français comment fonctionne un vaccin ?",
    "¿Qué me recomiendas para aprender a cocinar? Responde en español.",
    "请用中文介绍一下长城。",
)
_TOOL_USES = (
    ("get_weather", "city", "Do I need an umbrella in Lisbon today?"),
    ("search_web", "query", "Find out who won the last Tour de France."),
    ("run_shell", "command", "Which files in this folder are larger than 10 MB?"),
    ("read_file", "path", "What does src/main.py do?"),
)

TEXTS = (*_PROSE, *_CODE, *_MATHEMATICS, *_OTHER_LANGUAGES)


def _tool(name: str, parameter: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    description = f"{name.replace('_', ' ').capitalize()}."
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _asking(question: str) -> Chat:
    return [{"role": "user", "content": question}]


CHATS: tuple[tuple[Chat, list[dict[str, Any]] | None], ...] = (
    *((_asking(question), None) for question in _QUESTIONS),
    *((_asking(question), [_tool(name, parameter)]) for name, parameter, question in _TOOL_USES),
)
"""Each chat's messages, and the tools that it offers."""
