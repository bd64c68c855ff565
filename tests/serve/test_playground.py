"""The page in Chromium, on a laptop and on a phone. Everything is done by keyboard, unless a test is about pointing."""

import json
import math
import re

import pytest

from tests.support import tiny
from tests.support.agents import WEATHER

SCREENS = {
    "laptop": {"viewport": {"width": 1280, "height": 620}},
    "phone": {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(params=SCREENS)
def page(browser, request):
    faults = []
    with browser.new_context(**SCREENS[request.param]) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.sent = []
        page.on("request", lambda each: page.sent.append(each.post_data_json) if each.method == "POST" else None)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert not faults


def enter(page, server):
    page.goto(server.url)
    if server.access.api_key:
        page.get_by_label("API key").fill(server.access.api_key)
        page.keyboard.press("Enter")
    page.get_by_text("tokens of context").wait_for()


def ask(page, text):
    page.locator("#prompt").fill(text)
    page.keyboard.press("Control+Enter")
    page.locator("#generate:enabled").wait_for()


def texts(page):
    return page.locator("#output .text").all_text_contents()


@pytest.mark.parametrize("mode", ["text", "chat"])
def test_html_from_the_model_shows_as_text_in_colour(page, locked, script, mode):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    enter(page, locked)
    page.locator("#mode").select_option(mode)
    ask(page, "<b>hello</b>!")
    assert "".join(texts(page)) == "<b>hello</b>!" + script
    assert page.locator("#output .text :not(span)").count() == 0
    likely = page.locator(".token").first.evaluate("token => getComputedStyle(token).backgroundColor")
    page.get_by_label("Temperature").fill("1000")
    page.get_by_label("Max tokens").fill("9")
    ask(page, "a")
    assert page.locator(".token.p0").first.evaluate("token => getComputedStyle(token).backgroundColor") != likely
    assert all(url.startswith(locked.url) for url in fetched)


def test_a_conversation_with_a_tool_survives_a_reload_and_can_start_afresh(page, forecaster):
    enter(page, forecaster)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_text("Tools, schema and reasoning").press("Enter")
    page.get_by_label("Tools, as").fill(json.dumps([WEATHER]))
    ask(page, "Oslo or Rome?")
    page.reload()
    page.get_by_text("The result of weather").wait_for()
    assert page.locator(".reasoning").text_content() == "I must ask."
    assert page.locator(".call").all_text_contents() == ['weather({"city": "Oslo"})', 'weather({"city": "Rome"})']
    ask(page, "4")
    ask(page, "25")
    assert texts(page) == ["Oslo or Rome?", "", "4", "25", "Degrees: 4, 25."]
    assert [each["role"] for each in page.sent[-1]["messages"]] == ["system", "user", "assistant", "tool", "tool"]
    page.get_by_role("button", name="Start afresh").press("Enter")
    page.reload()
    page.get_by_text("tokens of context").wait_for()
    assert (texts(page), page.get_by_label("System prompt").input_value()) == ([], "Be brief.")


def test_a_wrong_key_is_called_wrong_and_enter_there_sends_no_prompt(page, locked):
    page.goto(locked.url)
    page.get_by_text("Enter this server's API key").wait_for()
    page.locator("#prompt").fill("hello")
    for key, shown in [("sesam", "key is wrong"), ("sesame", "tokens of context"), ("sésame灯", "key is wrong")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_text(shown).wait_for()
    assert page.sent == []
    page.reload()
    page.get_by_text("tokens of context").wait_for()


def is_on_screen(page, selector):
    box, screen = page.locator(selector).bounding_box(), page.viewport_size
    return 0 <= box["x"] <= screen["width"] - box["width"] and 0 <= box["y"] <= screen["height"] - box["height"]


def test_alternatives_are_reached_by_keyboard_and_lie_on_the_screen(page, locked, script):
    enter(page, locked)
    for _ in range(2):
        ask(page, "a")
    page.keyboard.press("Shift+Tab")
    assert page.locator("tr.chosen td").all_text_contents() == ['"<"', "100.00%"]
    for key, expected in [("ArrowRight", "i"), ("End", script[-1]), ("ArrowLeft", script[-2])]:
        page.keyboard.press(key)
        assert page.locator("caption").text_content().startswith(f'"{expected}')
        assert is_on_screen(page, "#alternatives")
    page.keyboard.press("Escape")
    assert page.locator("#alternatives").is_hidden()


def test_alternatives_follow_a_tap_or_a_mouse_and_not_a_scroll(page, locked):
    enter(page, locked)
    for _ in range(2):
        ask(page, "a")
    first, other = page.locator(".assistant").last.locator(".token").all()[:2]
    has_touch = page.viewport_size["width"] < 500
    (first.tap if has_touch else first.hover)()
    for name in ("pointerover", "pointerenter", "pointermove"):
        other.dispatch_event(name, {"pointerType": "touch"})
    page.evaluate("scrollBy(0, 30)")
    assert page.locator("caption").text_content() == '"<": 100.00%'
    assert is_on_screen(page, "#alternatives")


def test_a_character_of_several_tokens_has_the_probability_of_them_all(page, server):
    def entry(name, chance):
        return {"token": name, "logprob": math.log(chance), "top_logprobs": []}

    logprobs = {"content": [entry(r"bytes:\xc3", 0.1), entry(r"bytes:\xa9", 0.9)]}
    chunk = json.dumps({"choices": [{"delta": {"content": "é"}, "logprobs": logprobs, "finish_reason": "stop"}]})
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
    enter(page, server)
    ask(page, "a")
    page.keyboard.press("Shift+Tab")
    assert page.locator("caption").text_content() == '"é": 9.00%, in 2 tokens'
    assert page.locator(".token").get_attribute("class") == "token p1"


@pytest.mark.parametrize("mode", ["text", "chat"])
def test_a_refusal_or_a_proxys_page_leaves_the_last_reply_and_the_prompt(page, locked, mode):
    enter(page, locked)
    page.locator("#mode").select_option(mode)
    ask(page, "a")
    before = texts(page)
    ask(page, "🌊" * 40)
    assert "Give 1 to 128" in page.get_by_role("alert").text_content()
    page.route("**/completions", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>"))
    ask(page, "b")
    assert "proxy, answered with status 502" in page.get_by_role("alert").text_content()
    assert (texts(page), page.locator("#prompt").input_value()) == (before, "b")


def test_an_empty_prompt_is_not_sent_and_the_seed_shown_repeats_a_reply(page, server):
    enter(page, server)
    ask(page, " ")
    assert (page.get_by_role("alert").text_content(), page.sent) == ("Type a prompt first.", [])
    page.get_by_label("Max tokens").fill("8")
    ask(page, "a")
    seed = int(re.match(r"Seed (\d+)", page.locator(".note").text_content())[1])
    again = server.client.chat.completions.create(
        model="m", messages=tiny.chat("a"), seed=seed, temperature=0.7, max_tokens=8
    )
    assert texts(page)[1] == again.choices[0].message.content
