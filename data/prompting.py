"""A model is prompted as it was trained: the chat template that it leaves with says how."""

from collections.abc import Callable
from dataclasses import replace

from plait.configs.schema import DataConfig
from plait.data.chat import for_chat, is_plain
from plait.data.chat.templates import is_chat_model, with_default_system, with_plain_template
from plait.data.chat.turns import with_trained_ending
from plait.data.records.fields import templates
from plait.data.survey import Survey
from plait.data.tokenizer import Tokenizer
from plait.data.tokenizing import joins_spaces


def for_reading(tokenizer: Tokenizer, surveys: list[Survey]) -> Tokenizer:
    """The tokenizer with a chat template, if the data needs one."""
    if any(survey.chats for survey in surveys):
        return for_chat(replace(tokenizer, chat_template=None) if is_plain(tokenizer) else tokenizer)
    if is_chat_model(tokenizer) and any(survey.prompts for survey in surveys):
        return for_chat(tokenizer)
    return tokenizer


def for_tuning(tokenizer: Tokenizer, surveys: list[Survey], is_untrained: Callable[[int], bool]) -> Tokenizer:
    """As `for_reading`, for a model that has to be able to end its answers."""
    reading = for_reading(tokenizer, surveys)
    as_chats = is_chat_model(reading) and any(survey.chats or survey.prompts for survey in surveys)
    return with_trained_ending(reading, is_untrained) if as_chats else reading


def as_trained(tokenizer: Tokenizer, survey: Survey, config: DataConfig) -> tuple[Tokenizer, list[str]]:
    """The tokenizer for the model that comes of this training data, and notes for the user."""
    if survey.system:
        if tuned := with_default_system(tokenizer, survey.system):
            return tuned, ["All the chats have one system prompt, which becomes the model's default."]
        return tokenizer, ["All the chats have one system prompt, which no template can hold. Give it as --system."]
    if not survey.prompts:
        return tokenizer, []
    if is_chat_model(tokenizer):
        return tokenizer, ["The model has a chat template, so each prompt and completion is a chat of two turns."]
    before, after = "", survey.prompt_ending
    if (template := templates(config)[0]) and len(template.names) == 1:  # the user's message is that field
        before, after = template.literals[0], template.literals[1] or after
    return with_plain_template(tokenizer, before, after.removesuffix(" ") if joins_spaces(tokenizer) else after), []
