"""What a template's model would say, worked out from transformers' rendering alone."""

import json
import re
from contextlib import suppress
from itertools import product
from os.path import commonprefix
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from corpus.cases import QUOTED, TEXT, THOUGHT, TOOLS, TURNS, said
from scripted import BOS, EOS

QUESTION, FOLLOW_UP = "Question0", "Question1"
PLAIN = TURNS["text"]

# Texts that look like an added token: a tag, a word in brackets, or one of MiniMax's three.
MARKER = re.compile(r"\]<\]minimax\[>\[|\[e~\[|\]~b\]|<[^<>\s=]+>|\[/?[A-Z][A-Z_ ]+\]")
THINKING_TAG = re.compile(r"</?((?:\w+[:|])?think)>|\[/?THINK\]")

# Templates have their own names for the switch, and their own places for the thought.
THINKING_SWITCHES = [{"enable_thinking": True}, {"thinking": True}, {"reasoning_effort": "high"}]
THOUGHT_FIELDS = ["reasoning_content", "thinking", "reasoning", "parts", "blocks"]


class Script(NamedTuple):
    """What the model says when the template is given these variables."""

    text: str
    variables: dict


class ThinkingTags(NamedTuple):
    """The markers around a thought, and the same with the text that the template adds."""

    opening: str
    closing: str
    before: str
    after: str


class Oracle:
    """Renderings here begin at the end of the question, so a system prompt is in none."""

    def __init__(self, source):
        self._source = source
        for self._has_parts, self.tools in product([False, True], [TOOLS, None]):
            self._chat = self._history(PLAIN, {}, [said("user", FOLLOW_UP)]) or ""
            if FOLLOW_UP in self._chat:
                break
        self.is_chat = FOLLOW_UP in self._chat
        self._tags = self._thinking_tags() if self.is_chat else None

    def scripts(self):
        """A script for each of `TURNS` that the template can write, by the turn's name."""
        scripts = {name: self._script(turn) for name, turn in TURNS.items()}
        text, thought = scripts["text, then a call"], scripts["a thought, then a call"]
        # Some templates write text before a call as a turn of its own, or as a thought.
        if text and (
            text.text.count(MARKER.findall(scripts["text"].text)[-1]) > 1
            or (thought and text.text == thought.text.replace(THOUGHT, TEXT))
        ):
            del scripts["text, then a call"]
        return {name: script for name, script in scripts.items() if script}

    def markers(self, scripts):
        texts = [self._chat, *(script.text for script in scripts.values())]
        return sorted({marker for text in texts for marker in MARKER.findall(text)})

    def keeps_thought_of_call(self):
        turn = TURNS["a thought, then a call"]
        return self._history(turn, {}, [result_of(turn)]) is not None

    def _render_whole(self, messages, **variables):
        messages = [said("user", QUESTION), *messages]
        if self._has_parts:
            messages = [
                {**message, "content": [{"type": "text", "text": message["content"]}]}
                for message in messages
            ]
        variables |= {"bos_token": BOS, "eos_token": EOS, "chat_template": self._source}
        with suppress(Exception):  # a template refuses its input with any error at all
            (text,), _ = render_jinja_template([messages], tools=self.tools, **variables)
            return text
        return ""

    def _render(self, messages, **variables):
        return self._render_whole(messages, **variables).partition(QUESTION)[2]

    def _prompt(self, variables):
        return self._render([], add_generation_prompt=True, **variables)

    def _history(self, turn, variables, following=()):
        """Renders a turn in the first of the messages' forms that the template writes in full."""
        texts = (self._render([message, *following], **variables) for message in messages_for(turn))
        return next((text for text in texts if is_faithful(text, turn)), None)

    def _thinking_tags(self):
        """As the template renders them, or else as its source spells them."""
        for variables, turn in product([{}, *THINKING_SWITCHES], TURNS.values()):
            if turn.thought and (text := self._history(turn, variables)):
                before, after = text.split(THOUGHT)
                opening, closing = MARKER.findall(before)[-1], MARKER.search(after)[0]
                after = re.match(rf"(?s).*?{re.escape(closing)}\s*", after)[0]
                return ThinkingTags(opening, closing, before[before.rindex(opening) :], after)
        if tag := THINKING_TAG.search(self._source):
            opening = tag[0].replace("/", "")
            closing = f"{opening[0]}/{opening[1:]}"
            return ThinkingTags(opening, closing, f"{opening}\n", f"\n{closing}\n\n")
        return None

    def _thinking_variables(self):
        """The variables under which the template lets its model think."""
        default = self._render_whole([], add_generation_prompt=True)
        for switch in THINKING_SWITCHES:
            prompt = self._render_whole([], add_generation_prompt=True, **switch)
            if prompt not in ("", default) and not prompt.rstrip().endswith(self._tags.closing):
                return switch
        return {}

    def _script(self, turn):
        if turn.thought and not self._tags:
            return None
        variables = self._thinking_variables() if turn.thought else {}
        text = self._continuation(turn, variables)
        # A template that drops thoughts from the history still has a model that writes them.
        if not text and turn.thought:
            rest = self._continuation(turn._replace(thought=""), variables)
            before = "" if self._is_open(self._prompt(variables)) else self._tags.before
            thought = before + THOUGHT + self._tags.after
            text = rest and thought + self._without_empty_thought(rest).lstrip()
        return Script(text, variables) if text else None

    def _is_open(self, prompt):
        """Whether the prompt leaves the model inside a thought."""
        tags = self._tags
        return bool(tags) and prompt.rfind(tags.opening) > prompt.rfind(tags.closing)

    def _without_empty_thought(self, text):
        opening, closing = re.escape(self._tags.opening), re.escape(self._tags.closing)
        return re.sub(rf"^\s*({opening})?\s*{closing}", "", text)

    def _continuation(self, turn, variables):
        """What follows the generation prompt in a turn, up to the token that ends the turn."""
        prompt, history = self._prompt(variables), self._history(turn, variables)
        if history is None:
            return None
        history = self._ended(history, turn)
        is_open = self._is_open(prompt)
        if history.startswith(prompt):
            text = history.removeprefix(prompt)
        elif turn.thought and is_open:
            text = history[history.index(THOUGHT) :]
        else:
            # The two differ in an empty or opened thought. They part before a whole marker.
            shared = len(commonprefix([prompt, history]))  # noqa: RUF071
            spans = [marker.span() for marker in MARKER.finditer(history)]
            text = history[next((start for start, end in spans if start < shared < end), shared) :]
            # Command R+ has an instruction before the header with which its prompt ends.
            text = text.removeprefix("".join(MARKER.findall(prompt)[-1:]))
            if self._tags and (is_open or self._tags.closing in prompt):
                text = self._without_empty_thought(text)
        if is_open and self._tags.closing not in text:
            text = self._tags.after + text.lstrip()
        return text

    def _ended(self, history, turn):
        """Cuts or extends a history to the token that ends its last turn."""
        ending = self._history(PLAIN, {}).rpartition(TEXT)[2]
        # Some templates append the start of another turn, asked or not.
        unasked = MARKER.sub("", self._render([]), count=1)
        if MARKER.match(unasked) and len(MARKER.findall(unasked)) > 1:
            ending, history = ending.removesuffix(unasked), history.removesuffix(unasked)
        is_closed = bool(MARKER.search(ending))
        # Others leave the last turn open. Their models end it with the next message's first token.
        between = self._chat.partition(TEXT)[2].partition(FOLLOW_UP)[0]
        ending = ending if is_closed else up_to_marker(between)
        # An EOS that follows only the last turn of a conversation is not the model's.
        markers = MARKER.findall(ending)
        end = ([marker for marker in markers if marker in between] or markers)[-1]

        last_part = history.rindex(turn.calls[-1][0] if turn.calls else TEXT)
        if end in history[last_part:]:
            return history[: history.index(end, last_part)] + end
        history = history.rstrip()
        if not turn.calls:
            return history + ending
        if not is_closed:
            longer = self._history(turn._replace(thought=""), {}, [result_of(turn)]) or ""
            return history + up_to_marker(longer.rpartition(history[-12:])[2])
        last_marker = MARKER.findall(history)[-1]
        if not history.endswith(last_marker):
            return history + end
        # A call has an end token of its own, or else the template writes one only after two calls.
        two_calls = self._history(TURNS["two calls"], {}) or ""
        _, found, rest = two_calls.rpartition(last_marker)
        return history + rest[: rest.index(end)] + end if found and end in rest else history


def up_to_marker(text):
    """The marker with which a text begins, after any space, or else EOS."""
    match = re.match(rf"\s*({MARKER.pattern})", text)
    return match[0] if match else EOS


def result_of(turn):
    return {**said("tool", FOLLOW_UP), "tool_call_id": "Ab3dEf6h0", "name": turn.calls[0][0]}


def messages_for(turn):
    """Yields the turn in each form that some template needs, the usual one first."""
    fields = THOUGHT_FIELDS if turn.thought else [None, "reasoning_content"]
    contents = [turn.text] if turn.text else ["", None]
    for field, content, encode in product(fields, contents, [dict, json.dumps]):
        message = said("assistant", content)
        if field == "parts":
            message["content"] = [{"type": "thinking", "thinking": turn.thought}]
            message["content"] += [{"type": "text", "text": turn.text}] * bool(turn.text)
        elif field == "blocks":
            blocks = [{"type": "thoughts", "text": turn.thought}]
            blocks += [{"type": "response", "text": turn.text}] * bool(turn.text)
            message["content"] = {"blocks": blocks}
        elif field:
            message[field] = turn.thought
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": f"Ab3dEf6h{number}",
                    "type": "function",
                    "function": {"name": name, "arguments": encode(arguments)},
                }
                for number, (name, arguments) in enumerate(turn.calls)
            ]
        yield message


def is_faithful(text, turn):
    """Whether a rendering has the turn's parts in order, written as a model would write them."""
    parts = [turn.thought, turn.text]
    garbled = [f'"{QUOTED}"', f"'{QUOTED}'", "'type': '", "[{'"]
    for name, arguments in turn.calls:
        parts += [name, *list(arguments)[:1]]
        garbled += [repr(arguments)] if arguments else []
        garbled.append(json.dumps(json.dumps(arguments)))
    in_order = re.search("(?s)" + ".*".join(map(re.escape, filter(None, parts))), text)
    return bool(in_order) and not any(sign in text for sign in garbled)
