import pytest


@pytest.mark.parametrize("mode", ["text", "chat"])
def test_html_from_the_model_shows_as_text_in_colour(browser, locked, script, mode):
    page, fetched, faults = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(locked.url)
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("Prompt").fill("<b>hello</b>!")
    page.get_by_text("128 tokens of context").wait_for()
    page.get_by_label("Mode").first.select_option(mode)
    page.get_by_role("button", name="Generate").click()
    page.get_by_text("finished").wait_for()
    assert page.locator("#output").text_content() == "<b>hello</b>!" * (mode == "text") + script
    assert page.locator("#output :not(span)").count() == 0

    first = page.locator(".token").first
    first.hover()
    assert page.locator("tr.chosen td").all_text_contents() == ['"<"', "100.00%"]
    likely = first.evaluate("token => getComputedStyle(token).backgroundColor")
    page.get_by_label("Temperature").fill("1000")
    page.get_by_label("Seed").fill("1")
    page.get_by_role("button", name="Generate").click()
    assert page.locator(".token.p0").first.evaluate("token => getComputedStyle(token).backgroundColor") != likely
    assert all(url.startswith(locked.url) for url in fetched)
    assert not faults


def test_a_refusal_is_shown(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    page.get_by_label("Prompt").fill("🌊" * 40)
    page.keyboard.press("Control+Enter")
    page.get_by_text("Give 1 to 128").wait_for()
    assert page.get_by_role("button", name="Generate").is_enabled()
