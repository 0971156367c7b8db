"""The turns of a chat, from OpenAI's, ShareGPT's and LLaMA-Factory's forms to the one that transformers uses."""

from typing import Any

from plait.data.pieces import Message, counts
from plait.data.records.fields import Blank, Unusable, as_answer, as_json, as_text, as_weight, field_name

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
USUAL_ROLES = frozenset(("user", "assistant", "system"))
REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("image", "images", "image_url", "audio", "audios", "input_audio", "video", "videos", "video_url")
FORM = 'must be a list of {"role": "...", "content": "..."}'


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value)) or ("from" in value and "value" in value)
    )


def are_turns(value: Any) -> bool:
    """Whether it is a turn or a list of them, rather than text or a JSON answer."""
    return is_turn(value[0] if isinstance(value, list) and value else value)


def turns(value: Any, name: str) -> list[Message]:
    """A role that is not in ROLES stays as it is."""
    if type(value) is not list:
        value = as_json(value, name)
        value = [value] if isinstance(value, dict) else value
    try:
        return [
            turn  # as nearly all are
            if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in USUAL_ROLES
            else _turn(turn)
            for turn in value
        ]
    except (TypeError, KeyError, AttributeError):
        raise Unusable(f"{name!r} {FORM}.") from None


def tools(value: Any) -> list[dict[str, Any]]:
    """ShareGPT's, and OpenAI's older `functions`, lack the wrapper round each schema."""
    found = [as_json(tool, "tools") for tool in _listed(as_json(value, "tools"))]
    if not all(isinstance(tool, dict) for tool in found):
        raise Unusable("'tools' must be a list of JSON schemas.")
    return [tool if "function" in tool or "type" in tool else {"type": "function", "function": tool} for tool in found]


def refuse_media(kind: object) -> Unusable:
    return Unusable(f"it holds {kind!r}, and plait trains on text alone: no pictures, audio, video or files.")


def _turn(given: dict[str, Any]) -> Message:
    rest = {field_name(key): value for key, value in given.items() if value is not None}
    speaker = field_name(rest.pop("role") if "role" in rest else rest.pop("from"))
    if not any(field_name(key) in ("content", "value", "tool_calls", "function_call") for key in given):
        raise KeyError("content")
    if media := next((key for key in MEDIA if rest.get(key)), None):
        raise refuse_media(media)
    content = rest.pop("content", rest.pop("value", None))
    calls = [
        *_listed(as_json(rest.pop("tool_calls", None) or [], "tool_calls")),
        *_listed(rest.pop("function_call", [])),
    ]
    reasoning = next(filter(None, [as_text(rest.pop(key, None), key) for key in REASONING]), "")
    if speaker == "function_call":
        content, calls = "", _listed(as_json(content, "function_call"))
    elif isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        texts: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
        for part in content:
            kind = {"input_text": "text", "output_text": "text", "thinking": "reasoning"}.get(
                part["type"], part["type"]
            )
            if kind not in texts:
                raise refuse_media(kind)
            texts[kind].append(next((part[key] for key in ("text", "value", part["type"]) if part.get(key)), ""))
        content, reasoning = "".join(texts["text"]), reasoning or "".join(texts["reasoning"])
        calls += texts["tool_call"]

    turn: Message = {"role": ROLES.get(speaker, speaker), "content": as_answer(content, "content")}
    if (weight := as_weight(rest.pop("weight", rest.pop("loss_weight", 1)))) != 1 and turn["role"] == "assistant":
        turn["weight"] = weight
    if content is None and not calls and counts(turn):
        raise Blank("have an answer of null")
    if calls:
        turn["tool_calls"] = list(map(_call, calls))
    if reasoning:
        turn["reasoning_content"] = turn["thinking"] = reasoning  # templates read one or the other
    return turn | {key: as_text(rest[key], key) for key in ("name", "tool_call_id") if key in rest}


def _call(given: Any) -> dict[str, Any]:
    """Templates write the arguments as JSON, so those that are JSON already are parsed, lest they be quoted twice."""
    call = as_json(given, "tool_calls")
    call = call if "function" in call else {"type": "function", "function": call}
    arguments = as_json(call["function"].get("arguments") or {}, "arguments")
    return call | {"function": call["function"] | {"name": call["function"]["name"], "arguments": arguments}}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
