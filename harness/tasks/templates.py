"""Render a chat's turns through a template, and refuse one that leaves out part of the data."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import field, frozen
from jinja2 import TemplateError

from harness.data.examples import Message
from harness.data.tokens import template_options
from harness.errors import UsageError
from harness.tasks.chats import END_OF_THOUGHT, Exchange, as_openai, has_thought
from harness.tasks.messages import REASONING

_GIVE_ANOTHER = "give another in data.chat_template"
_MOST_OUTLINES = 10_000


@frozen
class ChatTemplate:
    tokenizer: Any
    source: str
    checks_plain_chats: bool
    """Whether a chat of only roles and contents is refused too, if part of it is left out."""
    _shown_whole: set[int] = field(factory=set, init=False, eq=False)
    """The hashes of the outlines that it is known to render with nothing left out."""

    def render_answers(self, exchange: Exchange, places: Sequence[int]) -> list[tuple[str, str]]:
        """For each of these messages: the prompt that asks for it, and the text that follows."""
        stored, pairs = exchange.messages, []
        chat, tools = for_a_template(exchange)
        for place in reversed(places):  # the whole chat shows the most that could be wrong
            # With thinking left on, an empty thought would be part of every completion.
            thinks = has_thought(stored[place])
            asked = self._render(exchange, chat[:place], tools, thinks, asking=True)
            whole = self._render(exchange, chat[: place + 1], tools, thinks, asking=False)
            self._require_shown(exchange, stored[: place + 1], tools, thinks)
            answer = stored[place]["content"].rpartition(END_OF_THOUGHT)[2].strip()
            if not whole.startswith(asked) or answer not in whole[len(asked) :]:
                lacks_thought = asked.rstrip().endswith("<think>") and not thinks
                raise UsageError(
                    f"for row {exchange.id}, the chat template does not give its prompt and then "
                    f"the completion, so the two cannot be told apart: {_GIVE_ANOTHER}"
                    + " (this one opens a thought, and the answer has none)"
                    * lacks_thought
                )
            pairs.append((asked, whole[len(asked) :]))
        return pairs[::-1]

    def render_prompt(self, exchange: Exchange, thinks: bool) -> str:
        chat, tools = for_a_template(exchange)
        asked = self._render(exchange, chat[:-1], tools, thinks, asking=True)
        self._require_shown(exchange, exchange.messages[:-1], tools, thinks, asking=True)
        return asked

    def _render(
        self, exchange: Exchange, chat: list[Any], tools: Any, thinks: bool, *, asking: bool
    ) -> str:
        options = template_options(self.source, thinks)
        try:
            return self.tokenizer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=asking, tokenize=False, **options
            )
        except (TemplateError, TypeError, RecursionError) as error:
            raise UsageError(f"the chat template refuses row {exchange.id}: {error}") from error

    def _require_shown(
        self,
        exchange: Exchange,
        stored: Sequence[Message],
        tools: Any,
        thinks: bool,
        *,
        asking: bool = False,
    ) -> None:
        """Render marks in place of the values, which may be escaped, or be there by chance."""
        if not (self.checks_plain_chats or tools or any(len(turn) > 2 for turn in stored)):
            return
        kinds = tuple(sorted({"function" in tool for tool in tools or ()}))
        key = hash((thinks, asking, kinds, *map(outline, stored)))
        if key in self._shown_whole:
            return
        marks = _Marks()
        last = None if asking else len(stored) - 1
        chat = [marks.message(turn, trained=place == last) for place, turn in enumerate(stored)]
        text = self._render(exchange, chat, marks.tools(tools), thinks, asking=asking)
        if lost := dict.fromkeys(name for mark, name in marks.names.items() if mark not in text):
            raise UsageError(
                f"the chat template leaves out what row {exchange.id} has in {', '.join(lost)}: "
                f"{_GIVE_ANOTHER}, or take that out of the data"
            )
        if len(self._shown_whole) >= _MOST_OUTLINES:
            self._shown_whole.clear()
        self._shown_whole.add(key)


def outline(message: Message) -> tuple[Any, ...]:
    """What a template may go by: the role, which fields are filled, and the number of calls."""
    calls = json.loads(message["tool_calls"]) if "tool_calls" in message else ()
    arguments = tuple(bool(call["function"]["arguments"]) for call in calls)
    content = message["content"]
    return message["role"], *message, bool(content.strip()), END_OF_THOUGHT in content, arguments


def for_a_template(exchange: Exchange) -> tuple[list[dict[str, Any]], Any]:
    return list(map(_expanded, exchange.messages)), exchange.tools and json.loads(exchange.tools)


def _expanded(message: Message) -> dict[str, Any]:
    turn = as_openai(message)
    if "reasoning_content" in turn:  # templates differ in what they call it
        turn |= dict.fromkeys(REASONING, turn["reasoning_content"])
    return turn


@frozen
class _Marks:
    names: dict[str, str] = field(factory=dict)
    """By mark, the field that it stands for."""

    def new(self, name: str) -> str:
        self.names[mark := f"mark{len(self.names)}x"] = name
        return mark

    def message(self, message: Message, *, trained: bool) -> dict[str, Any]:
        """Templates forget earlier thoughts on purpose, and a result's name repeats its call's."""
        turn, role = _expanded(message), message["role"]
        thought, ends, content = turn["content"].rpartition(END_OF_THOUGHT)
        if role != "assistant":
            thought, ends, content = "", "", turn["content"]
        if trained and thought.replace("<think>", "").strip():
            thought = f"<think>\n{self.new('the thought before </think>')}\n"
        if content.strip():
            content = self.new(f"the content of {role} messages")
        turn["content"] = thought + ends + content
        if trained and "reasoning_content" in turn:
            turn |= dict.fromkeys(REASONING, self.new("reasoning_content"))
        if "name" in turn and role != "tool":
            turn["name"] = self.new("name")
        for function in _functions(turn.get("tool_calls", ())):
            function["name"] = self.new("tool_calls")
            if function["arguments"]:
                function["arguments"] = {"value": self.new("tool_calls")}
        return turn

    def tools(self, tools: Any) -> Any:
        marked = json.loads(json.dumps(tools))
        for function in _functions(marked or ()):
            function["name"] = self.new("tools")
        return marked


def _functions(items: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return (item.get("function", item) for item in items)
