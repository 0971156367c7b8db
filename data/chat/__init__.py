"""Conversations as tokens, through the tokenizer's chat template."""

from plait.data.chat.templates import is_plain, render
from plait.data.chat.turns import encode_chat, for_chat

__all__ = ["encode_chat", "for_chat", "is_plain", "render"]
