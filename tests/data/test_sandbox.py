"""A chat template cannot take much time or memory."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from plait.configs.errors import UserError
from plait.data import chat, trained
from plait.data.chat import sandbox
from tests.data.helpers import turn

TWICE = "{% set n = namespace(v='ab') %}{% for _ in range(60) %}{% set n.v = STEP %}{% endfor %}{{ n.v }}"


def render(template, content="a"):
    """Off the main thread, where no signal could stop it."""
    tokenizer = replace(trained.plain_bytes(), chat_template=template)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(chat.render, tokenizer, [turn("user", content)]).result()


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{% set _ = m(n - 1) %}{% set _ = m(n - 1) %}{% endif %}{% endmacro %}{{ m(60) }}",
        "{{ range(100000) | select('in', range(50000) | list) | list | length }}",
    ],
)
def test_an_endless_template_is_stopped(monkeypatch, template):
    monkeypatch.setattr(sandbox, "SECONDS", 0.02)
    with pytest.raises(UserError, match="ran for more than"):
        render(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 1500000000 }}",
        "{{ 1500000000 * [1] }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a'.ljust(1500000000) }}",
        "{{ 'a' | center(width=1500000000) }}",
        "{{ ['a'] | map('indent', 1500000000, true) | list }}",
        "{{ '%1500000000s' % 'a' }}",
        "{{ '%*s' % (1500000000, 'a') }}",
        "{{ '{:>1500000000}'.format('a') }}",
        "{{ ('a' * 50000).replace('a', 'b' * 50000) }}",
        "{{ range(1000) | map('string') | join('b' * 50000) }}",
        "{{ ('b' * 50000).join(range(1000) | map('string')) }}",
        "{{ [[1]] | tojson(indent=1500000000) }}",
        "{% set text = 'a' * 50000 %}{% for _ in range(50000) %}{{ text }}{% endfor %}",
        *(TWICE.replace("STEP", step) for step in ("n.v + n.v", "n.v ~ n.v", "[n.v, n.v]", "dict(a=n.v, b=n.v)")),
        TWICE.replace("'ab'", "3").replace("STEP", "n.v * n.v"),
    ],
)
def test_a_huge_value_is_refused_before_it_is_made(monkeypatch, template):
    monkeypatch.setattr(sandbox, "CHARACTERS", 1 << 19 if "50000" in template else 1 << 16)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="it makes"):
            render(template)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_grows_with_the_conversation(monkeypatch):
    monkeypatch.setattr(sandbox, "CHARACTERS", 100)
    assert render("{{ messages[0].content | trim + '!' }}", "a" * 10_000) == "a" * 10_000 + "!"


def test_it_has_what_transformers_gives_a_template():
    template = "{{ messages[0] | tojson }} {{ tools is none }} {{ strftime_now('%%') }} {{ 7 % 4 * 2.5 }}"
    assert render(template, "<é>") == '{"role": "user", "content": "<é>"} True % 7.5'
