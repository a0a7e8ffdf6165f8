"""Chat templates, held to what transformers makes of them."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lorgnette.core.errors import InputError
from lorgnette.inputs.templates import render, writes_content

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "Well, "}]
LOOP_WITH_WHITESPACE = """\
{% for m in messages %}
  {% if tools %}{% break %}{% endif %}
{{ m.content }}|
{% endfor %}
"""
FILTERS = (
    "{{ messages[0] | tojson }}{{ messages[0] | tojson(indent=1) }}"
    "{{ messages[1].content | trim }}|"
)
EXTENSIONS = (
    "{{ strftime_now('%%') }}"
    "{% generation %}{{ messages[1].content }}{% endgeneration %}{{ eos_token }}"
)


@pytest.mark.parametrize("continuing", [False, True])
@pytest.mark.parametrize("template", [LOOP_WITH_WHITESPACE, FILTERS, EXTENSIONS])
def test_rendering_equals_transformers(template, continuing):
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=template, continue_final_message=continuing, eos_token="$"
    )
    text = render(template, MESSAGES, {"eos_token": "$"}, continue_final_message=continuing)
    assert text == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_failing_template_is_an_input_error(template, words):
    with pytest.raises(InputError, match=words):
        render(template, MESSAGES, {})


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("{{ messages[0].content }}", False),
        ("{{ 'User: ' + messages[0].content }}", False),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", True),
    ],
)
def test_the_content_format_is_found_by_trying(template, parts):
    assert writes_content(template, {}, as_parts=parts)
    assert not writes_content(template, {}, as_parts=not parts)
